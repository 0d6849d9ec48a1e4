"""The agent loop. It knows nothing of tenants, leases or HTTP."""
