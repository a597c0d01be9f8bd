"""SchemaCheck stops a run whose data breaks a schema."""
