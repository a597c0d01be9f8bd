"""Writes the trained model for TF Serving."""
