"""Rollouts through clips, and their losses."""
