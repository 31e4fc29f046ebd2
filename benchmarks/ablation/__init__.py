"""The ablation: one recipe per row. Each removes one component from the next."""
