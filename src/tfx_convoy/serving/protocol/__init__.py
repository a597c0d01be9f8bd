"""TF Serving's gRPC and REST protocols."""
