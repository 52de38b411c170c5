"""Spreads a job's rows over several engines, which run as Ray actors."""
