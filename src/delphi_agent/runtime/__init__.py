"""The runtime: everything between a request and the agent loop.

It has five parts. Each imports only from those below it, and `node.py` wires them together.

    commands/     what a request does: prompts, control (abort, steer, respond), history (compact, fork, ...)
    scheduling/   who runs what: the scheduler with its line for each tenant, locks, the outbox, the sweep
    run/          one run on this node: the runner, its agents, and their host with its parts
    sessions/     the stored document: its transitions, `Sessions.update`, the lease, entries, queries
    events/       writing and reading a session's log

A run's state changes only through the functions of `sessions/transitions.py`:

    (new)     --activate-->  RUNNING
    (new)     --enqueue--->  QUEUED
    QUEUED    --activate-->  RUNNING
    QUEUED    --abort----->  ABORTED
    QUEUED    --expire_hold-->  FAILED
    RUNNING   --wait------>  WAITING
    RUNNING   --resume---->  RUNNING      on another node, after its own has stopped
    RUNNING   --complete-->  COMPLETED
    RUNNING   --fail------>  FAILED or ABORTED
    WAITING   --answer---->  ACCEPTED     once every call has its answer
    WAITING   --resume---->  RUNNING      when the wait expires, or to end it after an abort
    ACCEPTED  --resume---->  RUNNING      to go on, or to end it after an abort
"""
