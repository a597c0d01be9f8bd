"""Scores files with no server."""
