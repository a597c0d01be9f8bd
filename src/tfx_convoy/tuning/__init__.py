"""Searches for hyperparameters, with an ordinary run for each trial."""
