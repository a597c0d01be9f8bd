"""Trains the model that a model module describes, on packed records."""
