"""Training: recipes, datasets, clip synthesis, objectives and the training loop."""
