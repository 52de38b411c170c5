"""Turns rows into requests and answers into text. No torch."""
