"""The step on a mesh, where XLA partitions it through JAX."""
