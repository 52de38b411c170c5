"""Lets `python -m batchgen` run the command."""

from batchgen.cli import main

if __name__ == "__main__":
    main()
