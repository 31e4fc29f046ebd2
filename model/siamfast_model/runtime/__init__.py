"""Model runners, which execute a network on a device and store the templates there."""
