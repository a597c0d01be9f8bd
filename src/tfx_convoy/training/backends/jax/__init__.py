"""The keras-distribution strategy: the same module on JAX, over a mesh of devices."""
