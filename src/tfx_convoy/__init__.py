"""TFX components for multi-worker Keras 3 training that survives faults bit for bit."""
