// The frame around every page: the sidebar, and the choice of page by the URL's fragment.

import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { auditPage } from "./pages/audit.js";
import { ChatPage } from "./pages/chat.js";
import { usagePage } from "./pages/usage.js";
import { SessionList } from "./session-list.js";
import { signOut } from "./sign-in.js";
import { toggleTheme } from "./theme.js";
import { iconButton, reporting } from "./widgets.js";

export class Shell {
  sessions = new SessionList();
  #main = h("main");
  #leaving = new AbortController(); // ends the requests and listeners of the page that is shown
  #links = [link("#/usage", "chart", "Usage"), link("#/audit", "audit", "Audit log")];

  constructor(info, me, catalog) {
    Object.assign(this, { info, me, catalog });
    this.sidebar = this.#sidebar();
    const backdrop = h("div.backdrop", { onclick: () => this.#showMenu(false) });
    this.element = h("div.shell", null, this.sidebar, backdrop, this.#main);
  }

  start() {
    addEventListener("hashchange", () => this.#route());
    this.#route();
  }

  /** The bar at the top of a page. */
  header(title, ...controls) {
    const menu = iconButton("menu", "Menu", () => this.#showMenu(true));
    const hint = "A script plays the model. Tool calls and files are real.";
    const demo = this.info.scripted && h("span.badge.demo", { title: hint }, "Scripted demo, no real model");
    const heading = typeof title === "string" ? h("h1", null, title) : title;
    return h("header", null, h("span.menu", null, menu), heading, demo, h("div.controls", null, controls));
  }

  #route() {
    this.#leaving.abort();
    this.#leaving = new AbortController();
    const sessionId = /^#\/sessions\/([\w-]+)$/.exec(location.hash)?.[1];
    const report = { "#/usage": usagePage, "#/audit": auditPage }[location.hash];
    const page = report ? report(this) : new ChatPage(this, sessionId, this.#leaving.signal);
    for (const each of this.#links) each.ariaCurrent = each.hash === location.hash ? "page" : null;
    fill(this.#main, page.element);
    this.#showMenu(false);
    page.firstFocus.focus();
    reporting(() => this.sessions.open(sessionId))();
  }

  /** On a narrow screen the sidebar is a drawer. */
  #showMenu(open) {
    this.element.classList.toggle("menu-open", open);
    this.#main.inert = open;
    (open ? this.sidebar.querySelector("a") : this.#main.querySelector(".menu button"))?.focus();
  }

  #sidebar() {
    const { user, tenant, canSignOut } = this.me;
    const onkeydown = ({ key }) => key === "Escape" && this.#showMenu(false);
    const onclick = ({ target }) => target.closest("a") && this.#showMenu(false);
    return h(
      "aside.sidebar",
      { onkeydown, onclick, "aria-label": "Menu" },
      h("div.brand", null, h("img", { src: "console/icon.svg", alt: "" }), "Delphi Agent"),
      h("a.button", { href: "#/" }, icon("plus"), "New session"),
      this.sessions.element,
      h("nav", { "aria-label": "Tenant" }, this.#links),
      h(
        "footer",
        null,
        h(
          "div.identity",
          null,
          h("strong.subject", { title: user }, user),
          h("span.hint.subject", null, tenant),
        ),
        iconButton("theme", "Switch between light and dark", toggleTheme),
        canSignOut && iconButton("leave", this.info.auth === "local" ? "Switch user" : "Sign out", signOut),
      ),
    );
  }
}

function link(href, iconName, text) {
  return h("a.row", { href }, icon(iconName), text);
}
