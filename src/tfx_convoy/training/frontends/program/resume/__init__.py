"""Finds the stored state of a fit, and makes sure that it is the same fit."""
