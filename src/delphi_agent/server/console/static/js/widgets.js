// The small parts that every view uses.

import { h } from "./dom.js";
import { icon } from "./icons.js";

const TOAST_MS = 8000;
const STATUS_ICONS = { running: "spinner", done: "check", failed: "close", idle: "circle" };

/** Wraps an action so that its failure is shown. */
export function reporting(action) {
  return async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      if (error.name !== "AbortError") toast(error.message, "error");
    }
  };
}

export function toast(message, kind = "info") {
  const element = h(`div.toast.${kind}`, null, h("span", null, message));
  element.append(iconButton("close", "Dismiss", () => element.remove()));
  document.getElementById("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** `action` runs once at a time, so a double click sends one request. */
export function button(content, action, kind = "plain") {
  const element = h(`button.button.${kind}`, { type: "button" }, content);
  element.onclick = async () => {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    await reporting(action)();
    element.ariaBusy = null;
  };
  return element;
}

export function iconButton(name, label, action) {
  const element = button(icon(name), action, "icon-only");
  element.ariaLabel = element.title = label;
  return element;
}

export function copyButton(getText) {
  // Browsers offer the clipboard only over HTTPS and on localhost.
  if (!navigator.clipboard) return null;
  return iconButton("copy", "Copy", async () => {
    await navigator.clipboard.writeText(getText());
    toast("Copied.");
  });
}

/** A button that asks for files, and its hidden input. */
export function filePicker(makeButton, attributes, onFiles) {
  const input = h("input", { type: "file", multiple: true, hidden: true, ...attributes });
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    reporting(onFiles)(files);
  };
  return [makeButton(() => input.click()), input];
}

export function acceptDrops(element, onFiles) {
  element.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  element.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    reporting(onFiles)([...event.dataTransfer.files]);
  };
}

export function statusMark(state, label) {
  return h(
    `span.mark.${state}`,
    { role: "img", "aria-label": label, title: label },
    icon(STATUS_ICONS[state]),
  );
}

export function emptyState(iconName, title, text) {
  return h("div.empty", null, icon(iconName), h("strong", null, title), h("p", null, text));
}

export function table(headings, rows) {
  const head = h(
    "thead",
    null,
    h(
      "tr",
      null,
      headings.map((text) => h("th", { scope: "col" }, text)),
    ),
  );
  return h("div.table", { tabindex: 0 }, h("table", null, head, h("tbody", null, rows.map(tableRow))));
}

export function tableRow(cells) {
  return h(
    "tr",
    null,
    cells.map((cell) => h("td", null, cell)),
  );
}
