"""The DataGate component."""
