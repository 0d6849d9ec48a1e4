// A subagent, with a transcript of its own inside.

import { getPage } from "../api.js";
import { fill, h } from "../dom.js";
import { gist, words } from "../format.js";
import { icon } from "../icons.js";
import { reporting, statusMark } from "../widgets.js";

const MARKS = { RUNNING: "running", COMPLETED: "done" };

export class SubagentCard {
  #status = "RUNNING";
  #loaded = false;
  #mark = h("span");
  #subject = h("span.subject");
  #note = h("p.hint");

  constructor({ subagentId, role }, transcript) {
    this.id = subagentId;
    this.transcript = transcript;
    const title = h("strong", null, `${words(role)} subagent`);
    const summary = h("summary", null, icon("crew"), title, this.#subject, this.#mark);
    const ontoggle = () => this.element.open && this.#status !== "RUNNING" && this.#load();
    const body = h("div.card-body", null, this.#note, transcript.element);
    this.element = h("details.card.subagent", { ontoggle }, summary, body);
  }

  update({ status, summary, error }) {
    if (this.#status !== "RUNNING") return; // a replay tells of its start again
    this.#status = status;
    this.#subject.textContent = gist(summary ?? error ?? "Working…");
    fill(this.#mark, statusMark(MARKS[status] ?? "failed", words(status)));
  }

  /** Its run is over, but no result told how it ended. */
  settle() {
    if (this.#status === "RUNNING") this.#load();
  }

  #load = reporting(async () => {
    if (this.#loaded) return;
    const { items, next } = await getPage(`${this.transcript.workspace.base}/entries`, {
      subagentId: this.id,
    });
    this.#loaded = true;
    this.transcript.show(items.filter((entry) => !entry.subagent));
    // A fork has the results of its subagents, but not their entries.
    this.update(items.findLast((entry) => entry.subagent)?.subagent ?? { status: "ABORTED", error: "" });
    if (next) this.#note.textContent = "Only its newest steps are shown.";
    if (!items.length) this.#note.textContent = "Its steps are in the session that this one was forked from.";
  });
}
