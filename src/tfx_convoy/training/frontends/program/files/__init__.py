"""Lets the files that every worker of a program writes end up as one process would leave them."""
