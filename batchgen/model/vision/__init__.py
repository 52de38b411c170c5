"""The image side of a vision-language model: transformers' image processor and its vision tower.

Only a job with images imports the modules of this package.
"""
