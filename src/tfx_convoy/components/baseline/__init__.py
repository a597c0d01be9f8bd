"""Baseline fetches the stable model from the serving folder."""
