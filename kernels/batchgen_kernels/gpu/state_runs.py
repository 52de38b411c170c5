"""How the kernels of recurrent layers divide a step's runs among their programs.

The number of runs is known only on the device. So the grid's second axis has a size that follows from the
number of tokens, and a program takes every so-manyth run. It skips a continued run, which belongs to the
program that began the chain.
"""

import triton
import triton.language as tl

from batchgen_kernels import interface

FIELDS = tl.constexpr(len(interface.RUN_FIELDS))
CONTINUED = tl.constexpr(interface.CONTINUED)
MOST_PROGRAMS = 128  # along the axis of runs; with the other axis, this fills any card


def run_programs(tokens: int) -> int:
    """Return the size of the grid's second axis. Every chain has at least one token."""
    return min(tokens, MOST_PROGRAMS)


@triton.jit
def chain_end(runs_ptr, run, run_count):
    """The index after the last run of the chain that begins with `run`."""
    end = run + 1
    while tl.load(runs_ptr + end * FIELDS + 2, end < run_count, 0) == CONTINUED:
        end += 1
    return end
