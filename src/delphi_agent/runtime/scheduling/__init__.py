"""Who runs what: the scheduler with its line for each tenant, locks, the outbox and the sweep."""
