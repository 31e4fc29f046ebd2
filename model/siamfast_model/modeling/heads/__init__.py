"""Modules that compare templates with search features, and that regress boxes."""
