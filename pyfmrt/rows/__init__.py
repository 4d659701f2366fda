"""Values to entries: the only place that tokenises."""
