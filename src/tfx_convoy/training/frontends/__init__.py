"""Each front end turns what a user wrote into a task for the one training loop."""
