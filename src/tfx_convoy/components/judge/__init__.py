"""The Judge component."""
