"""Makes the seekable copy of each data file, without TensorFlow."""
