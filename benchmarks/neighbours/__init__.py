"""A quiet tenant beside a greedy one, on a `delphi serve` with 1.5 GB of memory and a disk of 2 GB.

Needs Linux with bubblewrap, root, and two idle cores.
"""
