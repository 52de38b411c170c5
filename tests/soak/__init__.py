"""The soak run, `make soak`: jobs under kills and I/O faults, held against an undisturbed run."""
