// What a user can do to a whole session.

import { post, request, sessionPath } from "../api.js";
import { ask, confirmDeletion } from "../dialogs.js";
import { excerpt } from "../format.js";
import { toast } from "../widgets.js";

export function titleOf(session) {
  return session.name || session.id;
}

export function command(sessionId, name, commandArgs) {
  return post({ sessionId, command: name, commandArgs });
}

export async function rename(session) {
  const name = await ask("Rename session", "Name", "Rename", { value: titleOf(session), maxlength: 256 });
  if (name) await request(sessionPath(session.id), { method: "PATCH", json: { name } });
}

export async function remove(session) {
  const text = `“${titleOf(session)}” will be removed for good, with its messages and files.`;
  if (!(await confirmDeletion("Delete this session?", text))) return;
  await request(sessionPath(session.id), { method: "DELETE" });
  location.hash = "#/";
}

export async function compact(session) {
  const label =
    "The model gets a summary in place of older messages. How many of the newest stay as they are?";
  const keep = await ask("Compact the conversation", label, "Compact", { type: "number", min: 0, value: 20 });
  if (!keep) return;
  toast("Summarising…");
  const { applied, error, message } = await command(session.id, "compact", { keep: Number(keep) });
  toast(applied ? "The older messages were summarised." : message, error ? "error" : "info");
}

export async function fork(session, entryId) {
  const name = `${excerpt(titleOf(session), 100)} (fork)`;
  const { forkSessionId } = await post({
    sessionId: session.id,
    command: "fork",
    commandArgs: { entryId },
    name,
  });
  location.hash = `#/sessions/${forkSessionId}`;
}
