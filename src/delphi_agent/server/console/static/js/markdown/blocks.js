// Markdown's blocks, built line by line. A line only adds to the page, and the newest can be taken back.

import { h } from "../dom.js";
import { copyButton } from "../widgets.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 10;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const FENCE = /^( {0,3})(`{3,}(?!`)(?=[^`]*$)|~{3,})\s*([\w+#-]*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const CHECKBOX = /^\[([ xX])\] /;

export class Blocks {
  // The two are replaced and never changed, so that `undo` can put the old ones back.
  #containers = []; // the open quotes and list items, outermost first
  #leaf = null; // the open paragraph, code block or table
  #undo = [];

  constructor(root, links) {
    this.root = root;
    this.links = links;
  }

  /** Takes back the newest line. */
  undo() {
    while (this.#undo.length) this.#undo.pop()();
  }

  /** Makes the newest line final. */
  keep() {
    this.#undo = [];
  }

  /** Adds to the newest line without parsing. */
  extend(text) {
    this.#append(this.#leaf?.element ?? this.root, document.createTextNode(text));
  }

  add(line) {
    const [containers, leaf] = [this.#containers, this.#leaf];
    this.#undo.push(() => ([this.#containers, this.#leaf] = [containers, leaf]));
    let [depth, rest] = this.#continued(line);
    if (depth === containers.length && leaf?.fence) return this.#fencedLine(rest);
    if (depth < containers.length) [this.#containers, this.#leaf] = [containers.slice(0, depth), null];
    rest = this.#openContainers(rest, containers[depth]);
    this.#leafLine(rest);
  }

  get #parent() {
    return this.#containers.at(-1)?.element ?? this.root;
  }

  #append(parent, node) {
    parent.append(node);
    this.#undo.push(() => node.remove());
    return node;
  }

  /** How many containers the line stays in, and the line without their prefixes. */
  #continued(line) {
    let depth = 0;
    for (const { list, indent } of this.#containers) {
      const spaces = line.search(/[^ ]/);
      if (!list && QUOTE.test(line)) line = line.replace(QUOTE, "");
      else if (list && line[0] === "\t") line = line.slice(1);
      else if (list && (spaces < 0 || spaces >= indent.least))
        line = line.slice(Math.min(spaces, indent.most));
      else break;
      depth++;
    }
    return [depth, line];
  }

  /** `closed` is the container that this line has left, whose list a new item joins. */
  #openContainers(line, closed) {
    while (this.#containers.length < MAX_DEPTH && !isRule(line)) {
      const found = QUOTE.exec(line) ?? ITEM.exec(line);
      if (!found) break;
      const isQuote = found[0].includes(">");
      const container = isQuote
        ? { element: this.#append(this.#parent, h("blockquote")) }
        : this.#item(found, closed);
      [this.#containers, this.#leaf, closed] = [[...this.#containers, container], null, null];
      line = line.slice(found[0].length);
    }
    return line;
  }

  #item([prefix, spaces, number], closed) {
    const tag = number ? "ol" : "ul";
    const list =
      closed?.list?.localName === tag ? closed.list : this.#append(this.#parent, h(tag, { start: number }));
    // Models indent by two under "1." as well.
    const indent = { least: spaces.length + 2, most: prefix.length };
    return { element: this.#append(list, h("li")), list, indent };
  }

  #leafLine(line) {
    const leaf = this.#leaf;
    const [fence, heading] = [FENCE.exec(line), HEADING.exec(line)];
    this.#leaf = null;
    if (!line.trim()) {
      if (leaf?.indented) this.#leaf = { ...leaf, blanks: leaf.blanks + 1 };
    } else if (fence) {
      this.#leaf = { element: this.#codeBlock(fence[3]), fence: fence[2], indent: fence[1].length };
    } else if (heading) {
      const level = Math.min(heading[1].length + 1, 6); // the page has the only h1
      this.#append(this.#parent, h(`h${level}`, null, inline(line.slice(heading[0].length), this.links)));
    } else if (isRule(line)) {
      this.#append(this.#parent, h("hr"));
    } else if (line.startsWith("    ") && (!leaf || leaf.indented)) {
      this.#leaf = { element: leaf?.element ?? this.#codeBlock(""), indented: true, blanks: 0 };
      this.extend(`${"\n".repeat(leaf?.blanks ?? 0)}${line.slice(4)}\n`);
    } else if (leaf?.alignments && line.includes("|")) {
      this.#leaf = leaf;
      this.#append(leaf.body, this.#row("td", line, leaf.alignments));
    } else if (leaf?.last?.includes("|") && alignmentsOf(line)) {
      this.#table(leaf, alignmentsOf(line));
    } else {
      this.#paragraphLine(line.trim(), leaf?.last ? leaf.element : null);
    }
  }

  #paragraphLine(line, paragraph) {
    const box = !paragraph && this.#containers.at(-1)?.list && CHECKBOX.exec(line);
    const checkbox = box && h("input", { type: "checkbox", disabled: true, checked: box[1] !== " " });
    const content = inline(box ? line.slice(3) : line, this.links);
    const span = h("span", null, paragraph && "\n", checkbox, content);
    const element = paragraph ?? this.#append(this.#parent, h("p"));
    this.#leaf = { element, last: line, span: this.#append(element, span) };
  }

  #codeBlock(language) {
    const code = h("code");
    const header = h(
      "div.code-header",
      null,
      h("span", null, language),
      copyButton(() => code.textContent),
    );
    this.#append(this.#parent, h("div.code", null, header, h("pre", { tabindex: 0 }, code)));
    return code;
  }

  #fencedLine(line) {
    const { fence, indent } = this.#leaf;
    if (line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())) this.#leaf = null;
    else this.extend(`${line.slice(Math.min(indent, line.search(/[^ ]|$/)))}\n`);
  }

  /** The paragraph's last line turns out to be a table's head. */
  #table({ element, span, last }, alignments) {
    span.remove();
    this.#undo.push(() => element.append(span));
    const [head, body] = [h("thead", null, this.#row("th", last, alignments)), h("tbody")];
    this.#append(this.#parent, h("div.table", { tabindex: 0 }, h("table", null, head, body)));
    this.#leaf = { body, alignments };
  }

  #row(tag, line, alignments) {
    const cell = (text, column) =>
      h(`${tag}.${alignments[column] ?? "left"}`, null, inline(text, this.links));
    return h("tr", null, cellsOf(line).map(cell));
  }
}

function isRule(line) {
  return /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Reads a line such as `|:--|--:|`. Null for any other. */
function alignmentsOf(line) {
  const cells = cellsOf(line);
  if (!cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  return cells.map((cell) => (!cell.endsWith(":") ? "left" : cell.startsWith(":") ? "center" : "right"));
}
