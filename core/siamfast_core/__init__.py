"""Torch-free types, errors, input validation and file formats shared by every other package."""
