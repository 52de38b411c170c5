"""Writes and reads a job's output folder. Nothing here imports torch.

The folder holds a manifest, which describes the job, and shards, which hold the finished rows. The shards are
also the checkpoint: `shard_index` works out from them which rows are done. `store` creates and resumes the
folder, `mirror` copies it to remote storage, and `reader` reads it back.
"""
