"""The self-check, which compares each kernel and a graph's replay with the reference before a job runs."""
