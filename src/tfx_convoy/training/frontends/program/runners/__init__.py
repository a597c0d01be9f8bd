"""Runs a program's steps, many in one call."""
