"""A job from start to finish: its identity, its run, its progress and its summary.

Start with pipeline.py. A job reads rows from the input files, passes them through an engine, and writes the
results as shards. The shards are also the checkpoint, so running a job again does only the rows that are
missing.
"""
