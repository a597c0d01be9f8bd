"""Saves a run's state, and restores it."""
