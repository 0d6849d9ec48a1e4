"""What nodes share but can rebuild: leases, the event log, the work queue and rate limits."""
