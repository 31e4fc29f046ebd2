"""The default model: a small backbone, pixel-wise correlation and an anchor-free head."""
