"""Plain data and protocols that every other package shares."""
