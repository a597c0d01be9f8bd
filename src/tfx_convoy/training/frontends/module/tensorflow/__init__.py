"""CPUs and GPUs under TensorFlow, where each device holds the whole model."""
