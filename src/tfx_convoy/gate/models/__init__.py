"""Tells whether the served model still fits new rows, and whether a new one is no worse."""
