"""Compose the settings, wire the roles and own the run directory."""
