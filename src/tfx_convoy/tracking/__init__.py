"""Copies runs to MLflow, where its environment variable names a server."""
