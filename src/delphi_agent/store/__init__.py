"""The durable truth: sessions, entries, runs, audit, usage and keys."""
