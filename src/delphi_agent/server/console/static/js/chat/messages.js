// The items of a transcript, apart from tool calls and subagents.

import { fill, h } from "../dom.js";
import { icon } from "../icons.js";
import { Markdown } from "../markdown/markdown.js";
import { previewFile } from "../preview.js";
import { button } from "../widgets.js";

const MOST_FILES = 8;

export class UserMessage {
  #images = h("div.images");

  constructor(text) {
    this.element = h("article.user", { "aria-label": "Message" }, this.#images, h("p", null, text));
  }

  showImages(content) {
    showImages(this.#images, content);
  }
}

/** Events carry no images, so they are added when the stored entry is read. */
export function showImages(holder, content) {
  if (holder.firstChild) return;
  const image = ({ mediaType, data }) =>
    h("img", { src: `data:${mediaType};base64,${data}`, alt: "Attached image" });
  fill(holder, content.filter((block) => block.type === "image").map(image));
}

export class Reply {
  element = h("article.reply", { "aria-label": "Reply" });
  #text = "";
  #thoughts = null;

  constructor(workspace) {
    this.workspace = workspace;
    this.markdown = new Markdown(workspace);
    this.element.append(this.markdown.element);
  }

  think(delta) {
    if (!this.#thoughts) {
      this.#thoughts = h("p");
      const summary = h("summary", null, icon("chevron"), "Thinking");
      this.element.prepend(h("details.thinking", null, summary, this.#thoughts));
    }
    this.#thoughts.append(delta);
  }

  say(delta) {
    this.#text += delta;
    this.markdown.append(delta);
  }

  /** `text` is the whole reply, of which the deltas may have missed a part. */
  finish(text) {
    this.markdown.finish();
    if (text !== this.#text) this.markdown.element.replaceWith(Markdown.render(text, this.workspace));
    this.element.hidden = !text && !this.#thoughts;
  }
}

export function notice(kind, title, text) {
  const body = h("div", null, h("strong", null, title), text && h("p", null, text));
  return h(`div.notice.${kind}`, null, icon(kind === "error" ? "alert" : "stop"), body);
}

export function compaction(summary, workspace) {
  const title = h("summary", null, icon("compact"), "Earlier messages were summarised");
  return h("details.divider", null, title, Markdown.render(summary, workspace));
}

export function fileChange(paths, workspace) {
  return h("div.divider", null, icon("folder"), "Files changed", fileLinks(paths, workspace));
}

export function fileLinks(paths, workspace) {
  const link = (path) => button([icon("file"), path], () => previewFile(workspace, path), "chip");
  const more = paths.length > MOST_FILES && h("span.hint", null, "and more");
  return h("span.chips", null, paths.slice(0, MOST_FILES).map(link), more);
}
