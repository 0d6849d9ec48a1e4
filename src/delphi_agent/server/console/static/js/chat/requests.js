// What a waiting run asks for: approvals, and the results of tools that its client was to run.

import { h } from "../dom.js";
import { icon } from "../icons.js";
import { button } from "../widgets.js";
import { argumentList } from "./tool-card.js";

export class Requests {
  element = h("div.requests");
  #cards = new Map();

  constructor(respond) {
    this.respond = respond;
  }

  /** Keeps the cards that are still open, with what was typed in them. */
  show(requests) {
    for (const [id, card] of this.#cards) {
      if (requests.some((request) => request.toolCallId === id)) continue;
      card.remove();
      this.#cards.delete(id);
    }
    for (const request of requests) {
      if (this.#cards.has(request.toolCallId)) continue;
      this.#cards.set(request.toolCallId, this.element.appendChild(this.#card(request)));
    }
  }

  #card({ toolCallId, kind, toolName, args }) {
    const answer = (response) => this.respond({ toolCallId, ...response });
    const { title, controls } = (kind === "approval" ? approval : clientTool)(toolName, answer);
    return h(
      "section.request",
      { "aria-label": title },
      h("h2", null, icon("shield"), title),
      argumentList(args, Infinity), // nobody should approve what they cannot see
      h("div.actions", null, controls),
    );
  }
}

function approval(toolName, answer) {
  const reason = h("input", {
    "aria-label": "Reason for denying",
    placeholder: "Reason, if you deny (optional)",
  });
  const deny = button("Deny", () => answer({ decision: "deny", message: reason.value || null }));
  const allow = button("Allow", () => answer({ decision: "allow" }), "primary");
  return { title: `Allow ${toolName}?`, controls: [reason, deny, allow] };
}

function clientTool(toolName, answer) {
  const placeholder = "The app that started this run should answer. You can do so in its place.";
  const result = h("textarea", { "aria-label": "Result", placeholder, rows: 2, required: true });
  const decline = button("Decline", () => answer({ decision: "deny" }));
  const send = button(
    "Send result",
    () => result.reportValidity() && answer({ result: result.value }),
    "primary",
  );
  return { title: `Waiting for the result of ${toolName}`, controls: [result, decline, send] };
}
