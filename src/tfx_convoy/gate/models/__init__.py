"""What models make of rows: does the served one still fit, and is a new one no worse?"""
