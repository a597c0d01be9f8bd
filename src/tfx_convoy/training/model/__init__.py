"""The user's model module, and what is built from it."""
