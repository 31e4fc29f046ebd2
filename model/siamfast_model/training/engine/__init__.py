"""The training loop: initialization, optimizers, validation and checkpoints."""
