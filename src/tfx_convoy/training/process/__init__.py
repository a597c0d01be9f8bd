"""A worker as a process: its start, its devices, its reports and its failures."""
