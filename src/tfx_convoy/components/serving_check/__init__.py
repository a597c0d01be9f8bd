"""ServingCheck blesses a model only if TF Serving can run it."""
