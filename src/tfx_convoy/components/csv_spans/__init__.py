"""CsvSpans checks CSV and Parquet files, and converts them to tf.Examples."""
