// Markdown that grows as it streams. A finished line is parsed once, so the work is linear in the text.

import { h } from "../dom.js";
import { Blocks } from "./blocks.js";
import { Links } from "./links.js";

// The unfinished line is parsed again for each frame, up to this length. The rest stays plain until it ends.
const MAX_REPARSED = 2000;

export class Markdown {
  element = h("div.markdown");
  #blocks;
  #line = "";
  #unshown = ""; // the end of #line
  #frame = 0;

  constructor(workspace) {
    this.#blocks = new Blocks(this.element, new Links(workspace));
  }

  static render(text, workspace) {
    const markdown = new Markdown(workspace);
    markdown.append(text);
    markdown.finish();
    return markdown.element;
  }

  append(text) {
    for (const [index, piece] of text.split("\n").entries()) {
      if (index) this.#endLine();
      this.#line += piece;
      this.#unshown += piece;
    }
    this.#frame ||= requestAnimationFrame(() => this.#showUnfinished());
  }

  finish() {
    cancelAnimationFrame(this.#frame);
    if (this.#line) this.#endLine();
  }

  #endLine() {
    this.#blocks.undo();
    this.#blocks.add(this.#line.replace(/\r$/, ""));
    this.#blocks.keep();
    this.#line = this.#unshown = "";
  }

  #showUnfinished() {
    if (this.#line.length - this.#unshown.length > MAX_REPARSED) {
      this.#blocks.extend(this.#unshown);
    } else if (this.#line) {
      this.#blocks.undo();
      this.#blocks.add(this.#line);
    }
    [this.#unshown, this.#frame] = ["", 0];
  }
}
