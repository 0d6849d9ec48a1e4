"""The HTTP API. A route parses, calls the runtime and encodes the answer."""
