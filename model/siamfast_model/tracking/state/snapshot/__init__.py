"""Snapshots: sessions serialized as safetensors, with a format version."""
