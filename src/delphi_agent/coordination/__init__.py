"""What nodes share but can rebuild: leases, the lines for slots, event logs and rate limits."""
