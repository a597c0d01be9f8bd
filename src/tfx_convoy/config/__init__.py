"""What a user asks for: options, the job spec, and where it runs."""
