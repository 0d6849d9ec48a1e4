"""Which run starts when, and on which node."""
