"""One package per model family: `config.py` imports no torch, and `network.py` does."""
