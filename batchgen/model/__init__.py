"""The decoder that runs every model family, and the code that loads checkpoints into it."""
