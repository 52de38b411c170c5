"""Runs the layers of a transformers model over our paged KV cache, which is `--model-impl transformers`.

Only attention and the matrix products are ours. Nothing about the model is taken on trust: inspection.py
traces it before the weights are downloaded, and check.py compares it with its own forward pass afterwards.
"""
