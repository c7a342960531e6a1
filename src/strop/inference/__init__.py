"""Samplers: the embedded engine."""
