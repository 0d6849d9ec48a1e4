// One tool call: a line that opens to its arguments and its output.

import { fill, h } from "../dom.js";
import { excerpt } from "../format.js";
import { icon } from "../icons.js";
import { statusMark } from "../widgets.js";
import { diffView } from "./diff.js";
import { fileLinks, showImages } from "./messages.js";

const MAX_LIVE_CHARACTERS = 20_000;
const MAX_ARGUMENT_CHARACTERS = 100_000;
const ICONS = new Map(
  Object.entries({
    bash: "terminal",
    edit: "edit",
    find: "search",
    grep: "search",
    ls: "folder",
    read: "file",
    subagent_spawn: "crew",
    task_planning: "plan",
    write: "file",
  }),
);

export class ToolCard {
  done = false;
  #mark = h("span");
  #output = h("pre.output", { tabindex: 0, hidden: true });
  #images = h("div.images");
  #body = h("div.card-body");
  #live = "";

  constructor(name, args) {
    this.args = args;
    const summary = h(
      "summary",
      null,
      icon(ICONS.get(name) ?? "tool"),
      h("strong", null, name),
      h("span.subject", null, subjectOf(args)),
      this.#mark,
    );
    this.element = h("details.card.tool", null, summary, this.#body);
    fill(this.#body, argumentList(args), this.#output, this.#images);
    this.#setStatus("idle", "Not started");
  }

  start() {
    if (this.done) return;
    this.#live = ""; // a call runs again after a takeover
    this.#setStatus("running", "Running");
  }

  update(partial) {
    if (this.done) return;
    if (!this.#live) this.element.open = true;
    this.#live = (this.#live + partial).slice(-MAX_LIVE_CHARACTERS);
    this.#show(this.#live);
    this.#output.scrollTop = this.#output.scrollHeight;
  }

  complete({ text, isError, details, files }, workspace) {
    this.done = true;
    this.#setStatus(isError ? "failed" : "done", isError ? "Failed" : "Done");
    this.#show(text);
    if (typeof details?.diff === "string") {
      const { element, counts } = diffView(details.diff);
      fill(this.#body, element);
      this.#mark.before(counts);
    } else if (files.length) {
      this.#body.append(fileLinks(files, workspace));
    }
    if (isError || details?.diff) this.element.open = true;
  }

  showImages(content) {
    showImages(this.#images, content);
  }

  #show(text) {
    this.#output.textContent = text;
    this.#output.hidden = !text;
  }

  #setStatus(state, label) {
    fill(this.#mark, statusMark(state, label));
  }
}

/** The argument that says most about a call. */
export function subjectOf(args) {
  const candidates = [args.command, args.pattern, args.path, args.task, ...Object.values(args)];
  return excerpt(candidates.find((value) => typeof value === "string") ?? "");
}

/** Arguments in full, or as far as `limit` allows. */
export function argumentList(args, limit = MAX_ARGUMENT_CHARACTERS) {
  const row = ([name, value]) => {
    const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
    const shown =
      text.length > limit ? `${text.slice(0, limit)}\n[${text.length - limit} more characters]` : text;
    return [h("dt", null, name), h("dd", null, shown)];
  };
  return h("dl.arguments", null, Object.entries(args).map(row));
}
