"""Reads CSV files as people save them."""
