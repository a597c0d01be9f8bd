"""The kinds of data file that a run can train on."""
