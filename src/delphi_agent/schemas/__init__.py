"""JSON Schema, made safe to use whoever wrote the schema or the value.

A few lines of schema can cost a validator hours and gigabytes. jsonschema-rs holds the GIL and cannot be
interrupted, so a thread would not protect the server. The work is done in a process that can be killed.

checks.py    what the rest of the server calls; it answers the plainly cheap cases itself
workers.py   starts the worker processes and talks to them
worker.py    a worker's main loop, under limits on processor time and memory
schema.py    a compiled schema, and its error messages
rules.py     what a caller's schema must keep to
coerce.py    mends the slips that models often make in a tool's arguments

A worker imports the last four, so they import nothing else of this project and start quickly.
"""
