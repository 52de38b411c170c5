"""Files in and files out. Nothing here knows of models."""
