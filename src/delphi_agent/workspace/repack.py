"""Decides what to write again, so that some snapshots stop holding on to dead data."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from delphi_agent.workspace.index import Place
from delphi_agent.workspace.paced import paced
from delphi_agent.workspace.tree import Chunk, Tree, chunks_of

MAX_DEAD = 0.1  # the share of a pack that may be dead before its live chunks are worth moving


class Plan(NamedTuple):
    chunks: dict[str, Chunk]  # by digest: the one copy that the new indexes will use
    packs: set[str]  # to move the live chunks out of
    trees: list[Tree]  # to write a new index for


def plan_repack(trees: Sequence[Tree], sizes: dict[str, int]) -> Plan:
    """`sizes` has the size of each pack."""
    chunks: dict[str, Chunk] = {}
    data: Counter[str] = Counter()
    uses: dict[Tree, set[str]] = {}
    stale = {tree for tree in trees if len(tree.layers) > 1}
    for tree in trees:
        uses[tree] = {Place.of(tree.layers[-1].id).pack}
        for chunk in paced(chunks_of(tree.entries)):
            uses[tree].add(chunk.pack)
            if chunk.digest not in chunks:  # a second copy counts as dead
                chunks[chunk.digest] = chunk
                data[chunk.pack] += chunk.stored
    # An index that is replaced becomes dead too, which can tip its pack over, and so affect the other tree.
    while True:
        live = data.copy()
        for tree in set(trees) - stale:
            index = Place.of(tree.layers[-1].id)
            live[index.pack] += index.end - index.start
        wasteful = {pack for pack, size in sizes.items() if live[pack] < (1 - MAX_DEAD) * size}
        affected = {tree for tree in trees if uses[tree] & wasteful}
        if affected <= stale:
            return Plan(chunks, wasteful, [tree for tree in trees if tree in stale])
        stale |= affected
