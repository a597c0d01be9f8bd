"""Starts the workers of a run, watches them, and restarts them in place."""
