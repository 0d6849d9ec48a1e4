// What the usage and audit pages have in common.

import { fill, h } from "../dom.js";
import { emptyState } from "../widgets.js";

/** `render` resolves to the page's content, and runs again when one of the `filters` changes. */
export function reportPage(shell, title, filters, render) {
  const body = h("div.report");
  let latest = 0;
  const show = async () => {
    const turn = ++latest;
    const content = await render().catch((error) => failure(error, shell.me));
    if (turn === latest) fill(body, content);
  };
  const firstFocus = h("div.scroller", { tabindex: 0, role: "region", "aria-label": title }, body);
  const header = shell.header(title, h("div.actions", { onchange: show }, filters));
  show();
  return { element: h("div.page", null, header, firstFocus), firstFocus };
}

function failure(error, me) {
  if (error.status !== 403) return emptyState("alert", "This could not be loaded", error.message);
  return emptyState(
    "shield",
    "For admins only",
    `${me.user} is not an admin of ${me.tenant}. Sign in as one to see this.`,
  );
}
