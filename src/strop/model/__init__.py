"""Load, run and save a model."""
