"""Writing and reading a session's event log."""
