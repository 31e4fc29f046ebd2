"""The phases of `step.run_step`. Each returns an immutable value and modifies no input."""
