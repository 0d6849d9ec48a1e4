// The messages that wait: queued runs, and steering that the agent has not read yet.

import { fill, h } from "../dom.js";
import { excerpt } from "../format.js";
import { forTab } from "../storage.js";
import { iconButton } from "../widgets.js";

export class Queue {
  element = h("ul.queue", { "aria-label": "Waiting messages" });
  #runIds = [];
  #steers = [];

  constructor(withdraw) {
    this.withdraw = withdraw;
  }

  /** The server lists queued runs by id alone, so the tab keeps their words. */
  remember(runId, prompt) {
    forTab.set(`queued.${runId}`, excerpt(prompt));
  }

  showRuns(runIds) {
    for (const id of this.#runIds) {
      if (!runIds.includes(id)) forTab.remove(`queued.${id}`);
    }
    this.#runIds = runIds;
    this.#render();
  }

  /** Returns a function that takes it off the list again. */
  addSteer(prompt) {
    const row = this.#row("Steering", excerpt(prompt));
    this.#setSteers([...this.#steers, row]);
    return () => this.#setSteers(this.#steers.filter((other) => other !== row));
  }

  clearSteers() {
    this.#setSteers([]);
  }

  #setSteers(rows) {
    this.#steers = rows;
    this.#render();
  }

  #render() {
    const queued = (id) => {
      const text = forTab.get(`queued.${id}`) ?? "A message from another window";
      return this.#row(
        "Queued",
        text,
        iconButton("close", `Withdraw: ${text}`, () => this.withdraw(id)),
      );
    };
    fill(this.element, this.#steers, this.#runIds.map(queued));
  }

  #row(label, text, action) {
    return h("li", null, h("span.badge", null, label), h("span.subject", null, text), action);
  }
}
