"""What a run stores and reports: its directory, events and status."""
