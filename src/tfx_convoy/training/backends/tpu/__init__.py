"""One machine's TPU cores under TensorFlow."""
