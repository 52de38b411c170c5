"""The `batchgen` command and its subcommands."""

import sys
from typing import NoReturn

from batchgen.core.errors import Refused
from batchgen.core.operating_system import check_operating_system


def main() -> NoReturn:
    """Run the command. The subcommands are imported only on an operating system that they support."""
    try:
        check_operating_system()
    except Refused as reason:
        print(f"error: {reason}", file=sys.stderr)
        sys.exit(2)
    from batchgen.cli import commands

    commands.main()
