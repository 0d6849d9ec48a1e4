// The Markdown within one line: code, emphasis, links and images. One pass, with a bounded stack.

import { h } from "../dom.js";

const MOST_OPEN = 16;
const TOKEN =
  /\\[!-/:-@[-`{-~]|`+|\*+|_+|~~|!?\[|\]|<br ?\/?>|<https?:\/\/[^\s<>]+>|https?:\/\/[^\s<>[\]`*"]+/g;
// Each part stops at the next bracket or quote, so no text is scanned again for each "](" before it.
const TARGET = /\((?:<([^<>]{1,2000})>|((?:[^\s()]|\([^\s()]*\)){1,2000}))(?: "[^"]*")?\)/y;
const TAGS = { "*": "em", _: "em", "**": "strong", __: "strong", "~~": "del" };
const WORD = /[\p{L}\p{N}]/u;

/** Returns a list of strings and elements. */
export function inline(text, links) {
  return new Line(text, links).parse();
}

class Line {
  #out = [];
  #open = []; // marks that may yet be closed, each with its place in #out
  #at = 0;

  constructor(text, links) {
    this.text = text;
    this.links = links;
    this.closers = backtickClosers(text);
  }

  parse() {
    while (true) {
      TOKEN.lastIndex = this.#at;
      const found = TOKEN.exec(this.text);
      this.#out.push(this.text.slice(this.#at, found?.index));
      if (!found) return joinText(this.#out);
      this.#at = found.index + found[0].length;
      this.#take(found[0], found.index);
    }
  }

  #take(token, start) {
    if (token[0] === "\\") this.#out.push(token[1]);
    else if (token[0] === "`") this.#code(token, start);
    else if ("*_~".includes(token[0])) this.#emphasis(token, start);
    else if (token === "[" || token === "![") this.#begin(token);
    else if (token === "]") this.#link();
    else if (token.startsWith("<br")) this.#out.push(h("br"));
    else if (token[0] === "<") this.#out.push(this.links.link(token.slice(1, -1), token.slice(1, -1)));
    else this.#address(token, start);
  }

  #begin(mark) {
    if (this.#open.length < MOST_OPEN) this.#open.push({ mark, index: this.#out.length });
    this.#out.push(mark);
  }

  /** Takes out all that follows an open mark. Marks opened since then stay as text. */
  #end(depth) {
    const [{ index }] = this.#open.splice(depth);
    return joinText(this.#out.splice(index).slice(1));
  }

  #code(ticks, start) {
    const end = this.closers.get(start);
    if (!end) return void this.#out.push(ticks);
    this.#out.push(h("code", null, this.text.slice(this.#at, end).trim()));
    this.#at = end + ticks.length;
  }

  #emphasis(run, start) {
    const [before, after] = [this.text[start - 1] ?? " ", this.text[this.#at] ?? " "];
    const inWord = (character) => run[0] === "_" && WORD.test(character); // as in snake_case
    while (run && before.trim() && !inWord(after)) {
      const depth = this.#open.findLastIndex(({ mark }) => run.startsWith(mark));
      if (depth < 0) break;
      const { mark } = this.#open[depth];
      this.#out.push(h(TAGS[mark], null, this.#end(depth)));
      run = run.slice(mark.length);
    }
    if (!run || run.length > 3 || !after.trim() || inWord(before)) return void this.#out.push(run);
    for (const mark of run.length === 3 ? [run[0], run.slice(1)] : [run]) this.#begin(mark);
  }

  #link() {
    const depth = this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
    if (depth < 0) return void this.#out.push("]");
    TARGET.lastIndex = this.#at;
    const found = TARGET.exec(this.text);
    if (!found) {
      this.#open.splice(depth, 1);
      return void this.#out.push("]");
    }
    const [target, isImage] = [found[1] ?? found[2], this.#open[depth].mark === "!["];
    const content = this.#end(depth);
    const alt = () => content.map((part) => part.textContent ?? part).join("");
    this.#out.push(isImage ? this.links.image(target, alt()) : this.links.link(target, content));
    this.#at += found[0].length;
  }

  #address(token, start) {
    let length = token.length;
    const trailing = token.includes("(") ? ".,;:!?'" : ".,;:!?')";
    while (trailing.includes(token[length - 1])) length--;
    const address = token.slice(0, length);
    this.#out.push(this.links.link(address, address));
    this.#at = start + length;
  }
}

/** Maps the place of each run of backticks to that of the next run of the same length. */
function backtickClosers(text) {
  const [closers, latest] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    closers.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return closers;
}

function joinText(parts) {
  const joined = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += part;
    else joined.push(part);
  }
  return joined;
}
