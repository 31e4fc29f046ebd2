"""Decoding of images and video packets, which does not depend on sessions."""
