"""Training data: datasets on disk, clips for the trainer, and their layout on the device."""
