"""Fails a test during which the product blocked an event loop, in the test's process or in a server.

faults.py    decides whose fault a stack is, and reports it
waits.py     notices calls that wait for a disk, a thread or the clock
watch.py     knows which loops are serving, and notices long stretches of computing on them
plugin.py    turns the guard on for pytest
site/        turns it on in a server that a test starts
"""


def install():
    from tests.loop_guard import waits, watch

    waits.install()
    watch.install()
