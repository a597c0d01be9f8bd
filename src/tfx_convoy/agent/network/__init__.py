"""How the agents of several nodes talk to each other."""
