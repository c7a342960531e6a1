"""`strop trainer`: the trainer as a process of its own, or as several."""
