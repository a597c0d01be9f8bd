"""Connects the agents of several nodes, and tells which ports the workers open."""
