"""One run, on the node that holds its session."""
