"""Requests, views and events, each defined once for the runtime, the server and the SDK."""
