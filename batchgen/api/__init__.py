"""The Python interface: `Generator`, `run`, and the two ways to work with Hugging Face `datasets`."""
