"""The `tfx-convoy` command. Its start-up imports neither TensorFlow nor Keras."""
