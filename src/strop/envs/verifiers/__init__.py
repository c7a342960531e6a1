"""Environments written for the verifiers library, run in an interpreter of their own."""
