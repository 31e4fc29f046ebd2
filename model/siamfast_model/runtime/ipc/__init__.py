"""Sharing one runner between processes, with typed messages and shared memory."""
