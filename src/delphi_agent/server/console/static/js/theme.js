// The system's light or dark, until the user picks the other.

import { forGood } from "./storage.js";

export function applyTheme() {
  document.documentElement.style.colorScheme = forGood.get("theme") ?? "";
}

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  if (forGood.get("theme") === null) forGood.set("theme", system === "dark" ? "light" : "dark");
  else forGood.remove("theme");
  applyTheme();
}
