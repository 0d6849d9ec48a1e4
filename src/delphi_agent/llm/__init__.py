"""Messages, models, and the providers that stream replies."""
