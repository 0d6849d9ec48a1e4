// The box in which a message is written. While a run is active it steers, queues and stops.

import { fill, h } from "../dom.js";
import { icon } from "../icons.js";
import { acceptDrops, button, filePicker, iconButton, reporting } from "../widgets.js";
import { Attachments } from "./attachments.js";

export class Composer {
  input = h("textarea", { "aria-label": "Message", rows: 1 });
  #attachments = new Attachments();
  #error = h("p.error-text", { role: "alert" });
  #sending = Promise.resolve();

  /** `send` takes the fields of a chat request. */
  constructor(choices, send, stop) {
    this.choices = choices;
    this.send = send;
    const attach = (files) => this.#attachments.add(files);
    this.whenIdle = h(
      "div.actions",
      null,
      button([icon("up"), "Send"], () => this.submit("FOLLOWUP"), "primary"),
    );
    this.whenBusy = h(
      "div.actions",
      null,
      button([icon("stop"), "Stop"], stop),
      Object.assign(
        button("Steer", () => this.submit("STEER")),
        { title: "Add to this run (Ctrl+Enter)" },
      ),
      Object.assign(
        button("Queue", () => this.submit("FOLLOWUP"), "primary"),
        { title: "Send afterwards (Enter)" },
      ),
    );
    const picker = filePicker(
      (open) => iconButton("image", "Attach images", open),
      { accept: "image/*" },
      attach,
    );
    const toolbar = h(
      "div.toolbar",
      null,
      picker,
      choices.agentSelect,
      choices.modelSelect,
      this.whenIdle,
      this.whenBusy,
    );
    this.element = h("div.composer", null, this.#error, this.#attachments.element, this.input, toolbar);
    this.input.onkeydown = (event) => this.#onKey(event);
    this.input.onpaste = ({ clipboardData }) => {
      if (!clipboardData.types.includes("text/plain")) reporting(attach)([...clipboardData.files]);
    };
    acceptDrops(this.element, attach);
    this.setBusy(false);
  }

  setBusy(busy) {
    const leaving = busy ? this.whenIdle : this.whenBusy;
    if (leaving.contains(document.activeElement)) this.input.focus();
    this.whenIdle.hidden = busy;
    this.whenBusy.hidden = !busy;
    this.input.placeholder = busy ? "Steer this run, or queue the next message" : "Message the agent";
  }

  /** Messages go out one at a time, in the order of their writing. */
  submit(queueMode) {
    this.input.focus();
    const prompt = this.input.value;
    if (!prompt.trim()) return;
    this.input.value = "";
    this.#sending = this.#sending.then(() => this.#post(prompt, queueMode));
  }

  async #post(prompt, queueMode) {
    try {
      await this.send({
        prompt,
        queueMode,
        attachments: this.#attachments.forRequest,
        ...this.choices.changes,
      });
      this.#attachments.clear();
      fill(this.#error);
    } catch (error) {
      this.input.value = [prompt, this.input.value].filter(Boolean).join("\n");
      fill(this.#error, icon("alert"), error.message);
    }
  }

  #onKey(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    this.submit(event.ctrlKey || event.metaKey ? "STEER" : "FOLLOWUP");
  }
}
