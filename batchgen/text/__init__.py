"""This package turns rows into requests of token ids, and the engine's outputs back into text.

Start with `processor.py`, which drives the rest. Stop strings and constraints reach the engine as instances
of `core.matcher.Matcher`. Nothing here imports torch.
"""
