"""Saves what a program's hooks and data have changed, and brings it back after a restart."""
