"""A session's files: immutable snapshots, and the working copy that a run uses."""
