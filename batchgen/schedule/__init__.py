"""Decides what each step computes, and which blocks hold the result. NumPy only: no torch, no text."""
