"""The BulkInferrer component."""
