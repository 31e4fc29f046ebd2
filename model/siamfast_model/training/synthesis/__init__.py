"""Synthetic clips: animated sprites over still backgrounds, with photometric augmentation."""
