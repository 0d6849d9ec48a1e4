// Finds out who the user is, asking only if the server cannot tell by itself.

import { get, useCredentials } from "./api.js";
import { fill, h } from "./dom.js";
import { forTab } from "./storage.js";

const LOCAL = { tenant: "local", user: "user-1" };
const TENANT = { name: "tenant", label: "Tenant", required: true };
const USER = { name: "user", label: "User", required: true };
const SECRET = { name: "token", type: "password", required: true };
const FORMS = {
  local: { text: "This server is local, so you can be any user of any tenant.", fields: [TENANT, USER] },
  gateway: { text: "No gateway has said who you are. Name the tenant and the user.", fields: [TENANT, USER] },
  keys: {
    text: "Use an API key from “delphi keys create”.",
    fields: [
      { ...SECRET, label: "API key" },
      { name: "user", label: "User, if the key names none" },
    ],
  },
  jwt: { text: "Use a token from your identity provider.", fields: [{ ...SECRET, label: "Token" }] },
  custom: {
    text: "Sign in to the application that hosts this console, then continue.",
    fields: [{ ...SECRET, label: "Bearer token, if it uses one", required: false }],
  },
};

/** Resolves to the identity, and whether it came from credentials that the user can change. */
export async function signIn(mode, root) {
  const saved = forTab.get("credentials");
  try {
    return await identify(saved ?? (mode === "local" ? LOCAL : {}));
  } catch (error) {
    if (error.temporary) throw error;
    return askFor(FORMS[mode], root, saved?.token ? error.message : "");
  }
}

export function signOut() {
  forTab.set("credentials", {});
  location.replace("#/");
  location.reload();
}

async function identify(credentials) {
  useCredentials(credentials);
  return { ...(await get("api/me")), canSignOut: Object.values(credentials).some(Boolean) };
}

function askFor({ text, fields }, root, problem) {
  return new Promise((resolve) => {
    const error = h("p.error-text", { role: "alert" }, problem);
    const onsubmit = async (event) => {
      event.preventDefault();
      const credentials = Object.fromEntries(
        [...new FormData(form)].map(([name, value]) => [name, value.trim()]),
      );
      try {
        resolve(await identify(credentials));
        forTab.set("credentials", credentials);
      } catch ({ message }) {
        error.textContent = message;
      }
    };
    const field = ({ label, ...attributes }) =>
      h("label.field", null, label, h("input", { autocomplete: "off", ...attributes }));
    const form = h(
      "form.box",
      { onsubmit },
      h("img", { src: "console/icon.svg", alt: "" }),
      h("h1", null, "Sign in to Delphi Agent"),
      h("p.hint", null, text),
      fields.map(field),
      error,
      h("button.button.primary", null, "Continue"),
    );
    fill(root, h("main.sign-in", null, form));
    form.elements[0].focus();
  });
}
