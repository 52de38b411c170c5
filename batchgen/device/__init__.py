"""Runs steps on a CPU or a GPU: the cache, the forward pass and the sampler."""
