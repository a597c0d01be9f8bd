"""Reads Parquet files as features, without TensorFlow."""
