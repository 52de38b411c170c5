"""The entry point of the `batchgen` command, and of `python -m batchgen`."""

import sys
from typing import NoReturn

from batchgen.errors import Refused
from batchgen.platforms import check_platform


def main() -> NoReturn:
    try:
        check_platform()
    except Refused as reason:
        print(f"error: {reason}", file=sys.stderr)
        sys.exit(2)
    from batchgen import cli

    cli.main()


if __name__ == "__main__":
    main()
