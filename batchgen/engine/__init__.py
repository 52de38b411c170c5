"""The engine: a loop over token ids, and around it the layer that takes text in and gives text out."""
