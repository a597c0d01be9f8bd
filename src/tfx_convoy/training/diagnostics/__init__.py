"""What a worker notes for people: summaries, profiles and the audit."""
