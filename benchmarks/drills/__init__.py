"""Failure drills on loopback: restarts, cameras, a soak test, overload and the memory limit."""
