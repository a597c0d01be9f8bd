"""The ways in which workers all-reduce their tensors."""
