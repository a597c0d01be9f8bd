"""Runs models on rows, for the gates and for the judging of a canary."""
