"""The ways in which workers add up their tensors."""
