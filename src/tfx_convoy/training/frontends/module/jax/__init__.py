"""The strategies keras-distribution and tpu: the same module on JAX, over a mesh of devices."""
