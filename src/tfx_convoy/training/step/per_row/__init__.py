"""The step for losses that add up over rows: gradients, their exchange, and the update."""
