// The sessions in the sidebar, most recently changed first.

import { getPage } from "./api.js";
import { titleOf } from "./chat/commands.js";
import { fill, h } from "./dom.js";
import { age } from "./format.js";
import { button, statusMark } from "./widgets.js";

const PAGE = 50;

export class SessionList {
  #list = h("ul");
  #more = button("Show more sessions", () => this.#load(this.#cursor), "row");
  #sessions = new Map();
  #cursor = null;
  #currentId = null;

  constructor() {
    this.element = h(
      "nav.sessions",
      { "aria-label": "Sessions" },
      h("h2", null, "Sessions"),
      this.#list,
      this.#more,
    );
    this.#more.hidden = true;
  }

  /** Marks a session as the open one, and reads the list again. */
  open(id) {
    this.#currentId = id;
    // Choosing from a later page must not fold the list up.
    return this.#load(null, Math.min(Math.max(PAGE, this.#sessions.size), 10_000));
  }

  showCurrent(session) {
    this.#currentId = session.id;
    this.#sessions.set(session.id, session);
    this.#render();
  }

  async #load(cursor, limit = PAGE) {
    const { items, next } = await getPage("api/sessions", { limit, cursor });
    if (!cursor) this.#sessions = new Map([...this.#sessions].filter(([id]) => id === this.#currentId));
    for (const session of items) {
      if (session.id !== this.#currentId || !this.#sessions.has(session.id))
        this.#sessions.set(session.id, session);
    }
    this.#cursor = next;
    this.#more.hidden = !next;
    this.#render();
  }

  #render() {
    const focused = this.#list.contains(document.activeElement) && document.activeElement.hash;
    const sessions = [...this.#sessions.values()].sort((a, b) => b.updatedAt.localeCompare(a.updatedAt));
    fill(
      this.#list,
      sessions.length ? sessions.map((session) => this.#row(session)) : h("li.hint", null, "None yet"),
    );
    if (focused) this.#list.querySelector(`[href="${focused}"]`)?.focus();
  }

  #row(session) {
    const current = session.id === this.#currentId && "page";
    const link = h(
      "a.row",
      { href: `#/sessions/${session.id}`, "aria-current": current, title: titleOf(session) },
      h("span.subject", null, titleOf(session)),
      session.activeRunId ? statusMark("running", "Active") : h("span.hint", null, age(session.updatedAt)),
    );
    return h("li", null, link);
  }
}
