"""Runs steps on a CPU or a GPU. It holds the KV cache, the forward pass and the sampler."""
