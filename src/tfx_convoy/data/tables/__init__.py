"""Reads and checks tables in CSV or Parquet files, for `init`, pipelines and `predict`."""
