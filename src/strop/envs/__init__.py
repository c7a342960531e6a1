"""Environments: tasks, an interaction, and rewards."""
