"""Judge decides about a canary by logged requests."""
