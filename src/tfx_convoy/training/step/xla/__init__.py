"""The step on a mesh. TensorFlow lowers it to HLO, and XLA partitions and runs it through JAX."""
