"""Times each feature on a real `delphi serve`, at a usual size and at ten times that.

Needs Linux with bubblewrap, two idle cores and 5 GB of disk. Every case checks its answers.
"""
