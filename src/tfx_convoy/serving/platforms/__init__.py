"""Where else a serving folder's labels can take effect."""
