"""Where the batches come from: packed records for a module, or what a program gives to `fit`."""
