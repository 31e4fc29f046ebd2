"""Metrics, the HTTP server for metrics and probes, and logging."""
