"""From TFRecord files to the batches of one replica."""
