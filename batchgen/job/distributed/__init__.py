"""Runs a job's engines in other processes: as Ray actors for `--workers`, or in a child after crashes.

The `Coordinator` stays in the command's process. It assigns row indices to workers, each of which is an
`Actor` that reads its own rows and writes its own shards. Only `ray_cluster` and `ray_local` import Ray.
"""
