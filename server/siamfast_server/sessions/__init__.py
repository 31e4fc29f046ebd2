"""Sessions: their store, request queues, responses and state histories."""
