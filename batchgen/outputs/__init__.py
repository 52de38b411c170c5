"""The output folder: its shards, its manifest and its mirror. Nothing here imports torch."""
