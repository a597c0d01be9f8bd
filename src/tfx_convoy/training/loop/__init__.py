"""The one training loop, its hooks, and its policy for saving."""
