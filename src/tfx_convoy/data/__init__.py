"""Turns data files into the batches of one replica."""
