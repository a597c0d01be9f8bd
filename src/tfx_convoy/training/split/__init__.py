"""Runs any step as if on one device: each replica runs all of it, but a layer on its rows alone."""
