"""Reads input files as rows, and finds the prompt in each. Nothing here imports torch."""
