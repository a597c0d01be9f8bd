"""TFX components for multi-worker Keras 3 training that survives faults bit for bit."""

from tfx_convoy.replica_context import all_gather

__all__ = ["all_gather"]
