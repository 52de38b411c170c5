"""A job from start to finish: its identity, its run, its progress and its summary."""
