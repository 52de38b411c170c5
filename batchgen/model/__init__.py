"""One decoder for every family, and the loading of checkpoints into it."""
