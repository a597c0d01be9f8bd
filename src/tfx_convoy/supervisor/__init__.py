"""Submits a job, follows it to its end, and shows its progress."""
