"""The parts of the KV cache manager that only models with sliding-window or recurrent layers need."""
