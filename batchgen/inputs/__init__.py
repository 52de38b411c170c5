"""Reads input files as rows, and finds the prompt in each row. Nothing here imports torch.

`files` finds the input files, and `source` presents them as one table, using the reader for each file format.
`prompt_formats` then turns each row of that table into a `Row` for the engine.
"""
