"""Pusher adds a blessed model to the serving folder, and moves its labels."""
