"""Readers of task files and hub data sets."""
