"""The self-check: each kernel, and a graph's replay, held against the reference before a job trusts it."""
