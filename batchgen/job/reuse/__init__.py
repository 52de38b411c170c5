"""Takes results from earlier jobs into a new one, for `--update` and `--reuse`.

`sources` opens the earlier jobs, `matching` pairs their rows with the new job's, `limits` decides how much of
each result still holds, and `copying` writes that into the new job.
"""
