// The session's tree as a picture. A step can be chosen, to go back to it or to fork from it.

import { getPage, sessionPath } from "../api.js";
import { subjectOf } from "../chat/tool-card.js";
import { fill, h, svg } from "../dom.js";
import { excerpt, gist } from "../format.js";
import { icon } from "../icons.js";
import { button, emptyState } from "../widgets.js";
import { layOut } from "./lanes.js";

const PAGE = 300;
const ROW = 34; // pixels, as in panels.css
const LANE = 16;

export class TreePanel {
  #tree = h("div.tree", { role: "radiogroup", "aria-label": "Steps" });
  #empty = emptyState(
    "fork",
    "No steps yet",
    "Each step shows up here. Go back to any, and the files go back too.",
  );
  #more = button("Show earlier steps", () => this.#showMore());
  #entries = [];
  #cursor = null;
  #session = null;
  #chosenId = null;
  #drawn = "";

  constructor(goTo, fork) {
    this.goButton = button([icon("back"), "Go back here"], () => goTo(this.#chosenId));
    this.forkButton = button([icon("fork"), "Fork"], () => fork(this.#chosenId));
    this.body = h("div.panel-body", null, this.#more, this.#tree, this.#empty);
    this.element = h("div.panel", null, this.body, h("footer.actions", null, this.goButton, this.forkButton));
    this.#more.hidden = true;
    this.#choose(null);
  }

  async refresh(session) {
    this.#session = session;
    const { items, next } = await this.#page(null);
    const overlap = this.#entries.findIndex((entry) => entry.id === items[0]?.id);
    if (overlap < 0) this.#cursor = next;
    this.#entries = this.#entries.slice(0, Math.max(0, overlap)).concat(items);
    this.#draw();
  }

  async #showMore() {
    const { items, next } = await this.#page(this.#cursor);
    [this.#entries, this.#cursor] = [items.concat(this.#entries), next];
    this.#draw();
  }

  #page(cursor) {
    return getPage(`${sessionPath(this.#session.id)}/entries`, { tree: true, limit: PAGE, cursor });
  }

  #choose(entryId) {
    this.#chosenId = entryId;
    this.goButton.disabled = this.forkButton.disabled = !entryId || Boolean(this.#session.activeRunId);
  }

  #draw() {
    const entries = this.#entries;
    const headId = this.#session.activeRunId ? entries.at(-1)?.id : this.#session.headEntryId;
    this.#choose(this.#chosenId);
    this.#more.hidden = !this.#cursor;
    this.#empty.hidden = entries.length > 0;
    const state = `${entries[0]?.id} ${entries.at(-1)?.id} ${headId}`;
    if (state === this.#drawn) return;
    this.#drawn = state;
    // A reply that calls tools is no place to stop, so its results stand for it.
    const isShown = (entry) => entry.id === headId || (entry.type !== "omission" && !callsOf(entry).length);
    const nodes = layOut(entries, headId, isShown);
    const calls = new Map();
    const labels = new Map(entries.map((entry) => [entry, labelOf(entry, calls)]));
    const rows = nodes.map((node) => this.#row(node, labels.get(node.entry), node.entry.id === headId));
    const atEnd = this.body.scrollHeight - this.body.scrollTop - this.body.clientHeight < ROW;
    fill(this.#tree, picture(nodes, headId), h("div.steps", null, rows));
    if (atEnd) this.body.scrollTop = this.body.scrollHeight;
  }

  #row({ entry, current }, [who, text], isHead) {
    const checked = entry.id === this.#chosenId;
    return h(
      current ? "label.current" : "label",
      null,
      h("input", { type: "radio", name: "step", checked, onchange: () => this.#choose(entry.id) }),
      h("strong", null, who),
      h("span.subject", { title: text }, text),
      isHead && h("span.badge", null, "Now"),
    );
  }
}

function callsOf(entry) {
  return (entry.content ?? []).filter((block) => block.type === "toolCall");
}

/** Who did what. `calls` gathers the arguments of calls for their results, which come later. */
function labelOf(entry, calls) {
  for (const call of callsOf(entry)) calls.set(call.id, call.arguments);
  if (entry.type === "files") return ["Files", excerpt(entry.files.join(", "))];
  if (entry.role === "tool") return [entry.toolName, subjectOf(calls.get(entry.toolCallId) ?? {})];
  const who = entry.type === "compaction" ? "Summary" : entry.role === "user" ? "You" : "Agent";
  return [who, gist(entry.text || entry.error || "")];
}

function picture(nodes, headId) {
  const [x, y] = [(node) => (node.lane + 0.5) * LANE, (node) => (node.row + 0.5) * ROW];
  const edge = (node) => {
    const [left, top] = [x(node.parent), y(node.parent)];
    const bend = `C${left} ${top + ROW / 2} ${x(node)} ${top + ROW / 4} ${x(node)} ${top + ROW * 0.75}`;
    return svg("path", { class: node.current && "current", d: `M${left} ${top}${bend}V${y(node)}` });
  };
  const dot = (node) => {
    const { id, role, isError } = node.entry;
    const classes = [node.current && "current", role === "user" && "prompt", isError && "failed"];
    const r = id === headId ? 5.5 : role === "tool" ? 3 : 4.5;
    return svg("circle", { class: classes.filter(Boolean).join(" "), cx: x(node), cy: y(node), r });
  };
  const width = nodes.reduce((lanes, node) => Math.max(lanes, node.lane + 1), 1) * LANE;
  const edges = nodes.filter((node) => node.parent).sort((a, b) => a.current - b.current);
  return svg(
    "svg",
    { width, height: nodes.length * ROW, "aria-hidden": "true" },
    edges.map(edge),
    nodes.map(dot),
  );
}
