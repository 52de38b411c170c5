"""Decides what each step computes, and which blocks of the KV cache hold the result.

Start at scheduler.py, and then read kv_cache_manager.py. The package uses only NumPy: no torch and no text.
"""
