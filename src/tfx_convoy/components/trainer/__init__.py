"""Trainer trains on several workers, and resumes after any fault."""
