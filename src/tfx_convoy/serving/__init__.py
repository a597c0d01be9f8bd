"""Runs exported models as TF Serving does."""
