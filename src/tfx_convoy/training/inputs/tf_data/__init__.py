"""Rewrites a tf.data pipeline, so that each worker does a share of its work."""
