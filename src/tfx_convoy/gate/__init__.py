"""Keeps bad data from being trained on, and a worse model from being pushed."""
