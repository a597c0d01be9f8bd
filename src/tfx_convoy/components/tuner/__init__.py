"""Tuner searches for hyperparameters, with a Trainer's run for each trial."""
