"""One training step, one evaluation, and the state that they change."""
