"""Accounting of memory, sessions and targets against limits of the whole server."""
