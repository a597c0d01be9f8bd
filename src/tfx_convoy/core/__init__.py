"""What every layer shares: the job spec, the run directory, events and errors."""
