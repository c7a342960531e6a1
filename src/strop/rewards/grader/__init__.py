"""The math grader. Start at `verdict.grade`."""
