"""Reward functions, the math grader and the worker pool."""
