// The side panel of a session. It shows one view at a time, and refreshes only that.

import { fill, h } from "../dom.js";
import { button, iconButton, toast } from "../widgets.js";

const WIDE = matchMedia("(min-width: 1180px)"); // as in panels.css
const REFRESH_MS = 300;

let lastView = "Files";

export class Inspector {
  toggle = iconButton("panel", "Files and tree", () => this.#toggle());
  #body = h("div.panel");
  #session = null;
  #stale = false;
  #refreshing = false;

  /** Each of `views` has an `element` and `refresh(session)`. */
  constructor(views) {
    this.views = views;
    this.tabs = Object.keys(views).map((name) => button(name, () => this.#select(name), "tab"));
    const close = iconButton("close", "Close the panel", () => this.#toggle());
    const header = h("header", null, h("div.tabs", null, this.tabs), close);
    const onkeydown = ({ key }) => key === "Escape" && this.#toggle();
    this.element = h("aside.inspector", { "aria-label": "Files and tree", onkeydown }, header, this.#body);
    this.#setOpen(WIDE.matches);
    this.#select(lastView);
  }

  showSession(session) {
    this.#session = session;
    this.refresh();
  }

  /** A burst of calls makes one request now, and one after it. */
  async refresh() {
    this.#stale = true;
    if (this.#refreshing) return;
    this.#refreshing = true;
    while (this.#stale && this.#session && this.element.isConnected && !this.element.hidden) {
      this.#stale = false;
      await this.views[lastView].refresh(this.#session).catch((error) => {
        if (!error.temporary && error.status !== 404) toast(error.message, "error"); // the chat reports those
      });
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    }
    this.#refreshing = false;
  }

  #select(name) {
    lastView = name;
    for (const tab of this.tabs) tab.ariaPressed = String(tab.textContent === name);
    fill(this.#body, this.views[name].element);
    this.refresh();
  }

  #toggle() {
    this.#setOpen(this.element.hidden);
    (this.element.hidden ? this.toggle : this.tabs[0]).focus();
    this.refresh();
  }

  #setOpen(open) {
    this.element.hidden = !open;
    this.toggle.ariaExpanded = String(open);
  }
}
