"""BulkInferrer scores CSV and Parquet files on Beam."""
