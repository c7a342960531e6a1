"""Choose tasks, keep rollouts in flight, bound staleness, evaluate."""
