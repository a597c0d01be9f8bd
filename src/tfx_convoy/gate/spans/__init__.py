"""The data gate tells whether a new span is like the accepted ones."""
