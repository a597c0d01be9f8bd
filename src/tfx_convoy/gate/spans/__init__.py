"""The data gate: is a new span like the accepted ones?"""
