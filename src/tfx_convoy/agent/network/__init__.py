"""How the agents of several nodes talk to each other, and which ports the workers open."""
