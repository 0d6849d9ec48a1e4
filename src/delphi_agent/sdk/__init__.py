"""The Python client. It speaks the HTTP API, either to a server or to the app in this process."""
