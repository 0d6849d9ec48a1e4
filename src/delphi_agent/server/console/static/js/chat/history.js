// The scrolling part of a chat: the newest entries, and older pages on request.

import { getPage } from "../api.js";
import { fill, h } from "../dom.js";
import { button, iconButton } from "../widgets.js";
import { Transcript } from "./transcript.js";

const PAGE = 200;
const NEAR_END = 40; // pixels

export class History {
  #older = h("div");
  #more = button("Show earlier messages", () => this.#showEarlier());
  #toEnd = iconButton("down", "Scroll to the end", () => this.scrollToEnd());
  #cursor = null;
  #olderPlan = null;
  #pinned = true; // it follows the end until the user scrolls up

  constructor(workspace, welcome, signal) {
    this.workspace = workspace;
    this.signal = signal;
    this.transcript = new Transcript(workspace);
    this.#more.hidden = this.#toEnd.hidden = true;
    const column = h("div.column", null, this.#more, this.#older, this.transcript.element, welcome);
    this.scroller = h("div.scroller", { tabindex: 0, role: "region", "aria-label": "Conversation" }, column);
    this.element = h("div.history", null, this.scroller, this.#toEnd);
    this.#followEnd(column);
  }

  get plan() {
    return this.transcript.plan ?? this.#olderPlan;
  }

  /** Reads the newest entries, and returns the last. */
  async catchUp() {
    const page = await this.#page(null);
    if (!this.transcript.leadsTo(page.entries)) {
      fill(this.#older);
      this.#olderPlan = null;
      this.#setCursor(page.cursor);
    }
    this.transcript.show(page.entries);
    return page.entries.at(-1);
  }

  scrollToEnd() {
    this.#pinned = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
  }

  async #showEarlier() {
    const page = await this.#page(this.#cursor);
    const transcript = new Transcript(this.workspace);
    transcript.show(page.entries);
    transcript.settle();
    const fromEnd = this.scroller.scrollHeight - this.scroller.scrollTop;
    this.#older.prepend(transcript.element);
    this.#olderPlan ??= transcript.plan;
    this.#setCursor(page.cursor);
    this.scroller.scrollTop = this.scroller.scrollHeight - fromEnd;
  }

  /** Results at the start of a page are left for the page that holds their calls. */
  async #page(cursor) {
    const { items, next } = await getPage(
      `${this.workspace.base}/entries`,
      { limit: PAGE, cursor },
      this.signal,
    );
    const entries = next
      ? items.slice(
          Math.max(
            0,
            items.findIndex((entry) => entry.role !== "tool"),
          ),
        )
      : items;
    return { entries, cursor: next && entries[0].id };
  }

  #setCursor(cursor) {
    this.#cursor = cursor;
    this.#more.hidden = !cursor;
  }

  #followEnd(column) {
    const { scroller } = this;
    let lastTop = 0;
    scroller.onscroll = () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
      if (atEnd || scroller.scrollTop < lastTop) this.#pinned = atEnd;
      this.#toEnd.hidden = this.#pinned;
      lastTop = scroller.scrollTop;
    };
    // What the user opens must stay where it is.
    scroller.onclick = ({ target }) => {
      if (target.closest("summary")) this.#pinned = false;
    };
    const observer = new ResizeObserver(() => this.#pinned && this.scrollToEnd());
    observer.observe(column);
    observer.observe(scroller);
    this.signal.addEventListener("abort", () => observer.disconnect());
  }
}
