"""Starts a job's agents, on this machine or on a cluster."""
