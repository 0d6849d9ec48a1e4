"""What a request does: `dispatch.py` takes chat requests, and `changes.py` the other changes to a session."""
