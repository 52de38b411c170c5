"""`read` returns a job's output as one table."""

import logging
import os

import pyarrow as pa

from batchgen.inputs.files import reading
from batchgen.job import summary
from batchgen.outputs.columns import empty_batch
from batchgen.outputs.reader import Output


def read(output: str | os.PathLike[str]) -> pa.Table:
    """Return the rows of the job in a folder or at a mirror's URL, in input order.

    Of an unfinished job it returns the rows that are done, and logs a warning that names the others.
    """
    location = os.path.expanduser(output)
    with reading(location):
        job = Output.read(location, verify=True, salvage=True)
        for line in summary.gaps(job):
            logging.getLogger("batchgen").warning(f"{job.folder}: {line}")
        return pa.concat_tables([pa.table(empty_batch(job.manifest.schema)), *job.in_order()])
