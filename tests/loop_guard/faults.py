"""Decides whether a stack is the product's fault, and reports it to a file that all processes share."""

import os
import traceback
from pathlib import Path

import delphi_agent

REPORT_VARIABLE = "DELPHI_TESTS_LOOP_FAULTS"  # names that file
PRODUCT = f"{Path(delphi_agent.__file__).parent}/"
TESTS = f"{Path(__file__).parents[1]}/"
GUARD = tuple(str(Path(__file__).with_name(name)) for name in ("faults.py", "waits.py", "watch.py"))
LIKE_IMPORTS = ("/linecache.py", "/inspect.py", "/mimetypes.py")  # each reads a file once, and remembers it

_reported = set()


def culprit(frame):
    """The product's innermost frame. None for a test's own code, the reading of source, and a start."""
    found = None
    while frame:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib") or file.endswith(LIKE_IMPORTS):
            return None
        if file.startswith(PRODUCT) and frame.f_code.co_name == "open_node":  # another node, on the same loop
            return None
        if not found and file.startswith(TESTS) and file not in GUARD:
            return None
        if not found and file.startswith(PRODUCT):
            found = frame
        frame = frame.f_back
    return found


def stack_of(frame):
    return traceback.StackSummary.extract(traceback.walk_stack(frame), limit=25, lookup_lines=False)


def report(what, stack):
    """Reports each place in the product once, so that one fault does not fail every test."""
    place = next(((each.filename, each.lineno) for each in stack if each.filename.startswith(PRODUCT)), what)
    if place not in _reported:
        _reported.add(place)
        lines = traceback.format_list([each for each in reversed(stack) if each.filename not in GUARD])
        with open(os.environ[REPORT_VARIABLE], "a") as file:
            file.write(f"The event loop was blocked by {what}:\n{''.join(lines)}\n")


def take():
    """What has been reported since the last call."""
    with open(os.environ[REPORT_VARIABLE], "r+") as file:
        if text := file.read():
            file.truncate(0)
    return text
