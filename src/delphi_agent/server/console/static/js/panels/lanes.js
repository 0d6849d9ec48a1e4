// Lays a session's tree out in rows and lanes, with the way to the head in the first lane.

/** `entries` are oldest first. Returns a node for each that `isShown` accepts. */
export function layOut(entries, headId, isShown) {
  const [nodes, nearest] = [[], new Map()]; // an entry that is not shown stands for its nearest ancestor that is
  for (const entry of entries) {
    const parent = nearest.get(entry.parentId);
    const node = isShown(entry) ? { entry, parent, row: nodes.length, current: false } : null;
    if (node) nodes.push(node);
    nearest.set(entry.id, node ?? parent);
  }
  for (let node = nearest.get(headId); node; node = node.parent) node.current = true;
  for (const node of nodes) {
    if (node.parent && !node.parent.heir?.current) node.parent.heir = node; // the child that keeps the lane
  }
  assignLanes(nodes);
  return nodes;
}

function assignLanes(nodes) {
  const top = (node) => node.parent?.row ?? node.row;
  const starts = nodes.filter((node) => node.parent?.heir !== node).sort((a, b) => top(a) - top(b));
  const takenUntil = [Infinity];
  for (const start of starts) {
    const free = takenUntil.findIndex((row) => row < top(start));
    const lane = start.current ? 0 : free < 0 ? takenUntil.length : free;
    for (let node = start; node; node = node.heir) {
      node.lane = lane;
      if (lane) takenUntil[lane] = node.row;
    }
  }
}
