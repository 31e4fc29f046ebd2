"""The shipped weights, and the file format."""
