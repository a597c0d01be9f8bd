"""Frees the space of old runs, artifacts and packed data."""
