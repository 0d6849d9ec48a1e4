"""Requests, views and events: what the server and its clients say to each other."""
