"""Offline batch generation for language models."""

__version__ = "0.1.0"
