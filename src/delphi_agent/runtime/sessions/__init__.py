"""The stored session."""
