"""Fixtures for the real services that `scripts/services` starts."""
