import { get, whenSignedOut } from "./api.js";
import { fill } from "./dom.js";
import { Shell } from "./shell.js";
import { signIn } from "./sign-in.js";
import { applyTheme } from "./theme.js";
import { emptyState } from "./widgets.js";

const root = document.getElementById("app");

applyTheme();
try {
  const info = await get("actuator/info");
  const me = await signIn(info.auth, root);
  const [models, agents] = await Promise.all([get("api/catalog/models"), get("api/catalog/agents")]);
  const shell = new Shell(info, me, { models, agents });
  fill(root, shell.element);
  shell.start();
  whenSignedOut(() => location.reload()); // an expired token leads to the form, and then back to this page
} catch (error) {
  fill(root, emptyState("alert", "The console could not start", error.message));
}
