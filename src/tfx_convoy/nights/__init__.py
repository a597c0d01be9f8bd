"""Records what became of each run of a pipeline, for `status`, `report` and alerts."""
