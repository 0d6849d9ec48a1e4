import { getPage } from "../api.js";
import { h } from "../dom.js";
import { excerpt, moment, words } from "../format.js";
import { button, emptyState, table, tableRow } from "../widgets.js";
import { reportPage } from "./report.js";

export function auditPage(shell) {
  const [from, to] = [h("input", { type: "date" }), h("input", { type: "date" })];
  const filters = [h("label.inline", null, "From", from), h("label.inline", null, "to", to)];
  // The days are the reader's own, as the times in the table are.
  const bound = (input, time) => input.value && new Date(`${input.value}T${time}`).toISOString();
  return reportPage(shell, "Audit log", filters, async () =>
    render({ from: bound(from, "00:00"), to: bound(to, "23:59:59.999") }),
  );
}

async function render(period) {
  let { items, next } = await getPage("api/audit", period);
  if (!items.length)
    return emptyState("audit", "Nothing was recorded", "Runs, commands and tool calls show up here.");
  const log = table(["Time", "User", "Action", "Session", "Details"], items.map(cellsOf));
  const more = button("Show older records", async () => {
    ({ items, next } = await getPage("api/audit", { ...period, cursor: next }));
    log.querySelector("tbody").append(...items.map(cellsOf).map(tableRow));
    more.hidden = !next;
  });
  more.hidden = !next;
  return [h("div.audit", null, log), more];
}

function cellsOf({ timestamp, userId, action, sessionId, details }) {
  const { runId, ...others } = details;
  const detail = ([name, value]) =>
    h(
      "span.detail",
      null,
      h("span.hint", null, `${name} `),
      typeof value === "string" ? value : JSON.stringify(value),
    );
  return [
    h("time", { datetime: timestamp }, moment(timestamp)),
    userId,
    h("span.badge", null, words(action)),
    sessionId && h("a", { href: `#/sessions/${sessionId}`, title: sessionId }, excerpt(sessionId, 16)),
    Object.entries({ ...others, runId }) // the id says least, so it goes last
      .filter(([, value]) => value != null)
      .map(detail),
  ];
}
