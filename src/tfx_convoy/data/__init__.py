"""From data files to the batches of one replica."""
