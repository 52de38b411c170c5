"""`python -m scripts.draw_run` runs a small job at a terminal, and draws what it printed as docs/run.svg."""

import argparse
import html
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMANDS = [
    "batchgen run reviews.csv --template-file examples.json --choice Positive --choice Negative -o labels",
    "batchgen show labels --gold gold --rows 1",
    "batchgen export labels labels.csv --as wide",
]
COLUMNS = 104
FONT_SIZE, CHARACTER_WIDTH, LINE_HEIGHT, MARGIN = 13, 7.83, 18, 18
BACKGROUND, OUTPUT, COMMAND = "#1c2128", "#c9d1d9", "#7ee787"


def printed_by(command: str, folder: str) -> list[str]:
    """Run a command on a pseudo-terminal, and return the lines that it leaves on the screen."""
    arguments = [sys.executable, "-m", *shlex.split(command)]
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    screen, terminal = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "PYTHONPATH": path}
    with subprocess.Popen(arguments, cwd=folder, stdout=terminal, stderr=terminal, env=variables) as process:
        os.close(terminal)
        content = b""
        with suppress(OSError):  # Linux reports the end as an error
            while block := os.read(screen, 65536):
                content += block
    os.close(screen)
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", content.decode())
    if process.returncode:
        sys.exit(f"{command} failed:\n{text}")
    # A progress bar redraws its line after a carriage return.
    return [line.rpartition("\r")[2].rstrip() for line in text.split("\r\n")[:-1]]


def as_svg(lines: list[tuple[str, str]]) -> str:
    """Return a picture of a terminal that shows these pairs of a colour and a line."""
    width, height = round(COLUMNS * CHARACTER_WIDTH) + 2 * MARGIN, len(lines) * LINE_HEIGHT + 2 * MARGIN
    texts = [
        # Some viewers collapse ordinary spaces, whatever the style says.
        f'<text x="{MARGIN}" y="{MARGIN + FONT_SIZE + number * LINE_HEIGHT}" fill="{colour}">'
        f"{html.escape(line, quote=False).replace(' ', chr(0xA0))}</text>\n"
        for number, (colour, line) in enumerate(lines)
        if line
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-size="{FONT_SIZE}" '
        "font-family=\"'DejaVu Sans Mono', Menlo, Consolas, monospace\">\n"
        "<title>batchgen labels a CSV file, and reports its accuracy</title>\n"
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>\n{"".join(texts)}</svg>\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/run.svg")
    picture = parser.parse_args().picture
    lines: list[tuple[str, str]] = []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "jobs/tutorial", folder, dirs_exist_ok=True)
        for command in COMMANDS:
            lines.append((COMMAND, f"$ {command}"))
            for line in [*printed_by(command, folder), ""]:
                parts = textwrap.wrap(line, COLUMNS, subsequent_indent="  ", break_on_hyphens=False)
                lines += [(OUTPUT, part) for part in parts or [""]]
    picture.write_text(as_svg(lines[:-1]), encoding="utf-8")


if __name__ == "__main__":
    main()
