"""Runs Python on a simulated card: python -m tests.simulated_cuda [--card H100] -m batchgen ..."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace

from .cards import CARDS, GIB

parser = argparse.ArgumentParser(prog="python -m tests.simulated_cuda", description=__doc__)
parser.add_argument("--card", choices=CARDS, default="L4")
parser.add_argument("--memory", type=float, help="the card's memory in GiB")
parser.add_argument("--compiles", action="store_true", help="also run Triton's compiler for this card")
python = parser.add_mutually_exclusive_group(required=True)
python.add_argument("-m", nargs=argparse.REMAINDER, help="a module and its arguments")
python.add_argument("-c", nargs=argparse.REMAINDER, help="a program and its arguments")
python.add_argument("--script", nargs=argparse.REMAINDER, help="a file and its arguments")
options = parser.parse_args()

card = replace(CARDS[options.card], compiles=options.compiles)
if options.memory:
    card = replace(card, total_memory=int(options.memory * GIB))
arguments = options.script or (["-m", *options.m] if options.m else ["-c", *options.c])
with tempfile.TemporaryDirectory() as cache:
    variables = {"TRITON_CACHE_DIR": cache, **os.environ, **card.environment()}
    sys.exit(subprocess.call([sys.executable, *arguments], env=variables))
