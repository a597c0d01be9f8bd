"""Reads and checks CSV files, for pipelines and for `predict`."""
