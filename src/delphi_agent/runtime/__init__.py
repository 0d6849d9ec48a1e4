"""Admission, the life of a run, session commands, recovery and drain."""
