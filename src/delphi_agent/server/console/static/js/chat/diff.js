import { h } from "../dom.js";

const KINDS = { "+": "added", "-": "removed", "@": "hunk" };

/** Draws a unified diff, without its two lines of file names. */
export function diffView(diff) {
  const lines = diff.trimEnd().split("\n").slice(2);
  const count = (sign) => lines.filter((line) => line[0] === sign).length;
  const rows = lines.map((line) => h(`span.${KINDS[line[0]] ?? "same"}`, null, `${line}\n`));
  return {
    element: h("pre.diff", { tabindex: 0 }, rows),
    counts: h("span.counts", null, h("ins", null, `+${count("+")}`), h("del", null, `−${count("-")}`)),
  };
}
