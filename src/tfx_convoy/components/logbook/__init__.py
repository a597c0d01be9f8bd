"""Logbook lets a nightly run end at once if nothing is new."""
