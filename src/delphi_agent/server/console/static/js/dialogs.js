// Modal dialogs. The browser traps the focus in one, closes it on Escape, and gives the focus back.

import { h } from "./dom.js";
import { button } from "./widgets.js";

/** `content` gets a function that closes the dialog. Resolves to what that was called with. */
export function openDialog(title, content, kind = "small") {
  return new Promise((resolve) => {
    const dialog = h(`dialog.${kind}`, { "aria-label": title }, h("h2", null, title));
    const close = (value) => {
      dialog.close();
      resolve(value);
    };
    dialog.onclose = () => {
      dialog.remove();
      resolve();
    };
    dialog.append(...content(close));
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function confirmDeletion(title, text) {
  return openDialog(title, (close) => [
    h("p", null, text),
    h(
      "div.actions",
      null,
      button("Cancel", close),
      button("Delete", () => close(true), "danger"),
    ),
  ]);
}

/** Resolves to the field's value, or to undefined if the user cancels. */
export function ask(title, label, verb, attributes) {
  const input = h("input", { required: true, ...attributes });
  const answer = openDialog(title, (close) => {
    const onsubmit = (event) => {
      event.preventDefault();
      close(input.value);
    };
    const actions = h("div.actions", null, button("Cancel", close), h("button.button.primary", null, verb));
    return [h("form", { onsubmit }, h("label.field", null, label, input), actions)];
  });
  input.select();
  return answer;
}
