"""Unchanged programs: Keras's own `fit` loop, with its steps shared out, saved and resumed."""
