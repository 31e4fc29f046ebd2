"""Session state, and its serialization as a snapshot."""
