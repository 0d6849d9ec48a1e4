import { getPage } from "../api.js";
import { h } from "../dom.js";
import { day, DAY_MS } from "../format.js";
import { table } from "../widgets.js";
import { barChart } from "./bar-chart.js";
import { reportPage } from "./report.js";

const MEASURES = {
  totalRequests: "Runs",
  totalToolCalls: "Tool calls",
  totalInputTokens: "Input tokens",
  cacheReadTokens: "Cached input",
  totalOutputTokens: "Output tokens",
  cost: "Cost",
};

export function usagePage(shell) {
  const option = (days) => h("option", { value: days, selected: days === 30 }, `Last ${days} days`);
  const period = h("select", { "aria-label": "Period" }, [7, 30, 90].map(option));
  return reportPage(shell, "Usage", period, () => render(Number(period.value)));
}

async function render(days) {
  const dateOf = (_, n) => new Date(Date.now() - (days - 1 - n) * DAY_MS).toISOString().slice(0, 10);
  const dates = Array.from({ length: days }, dateOf);
  let rows = [];
  for (let cursor = ""; cursor !== null; ) {
    const page = await getPage("api/usage", { from: dates[0], by: "user,model", cursor });
    [rows, cursor] = [rows.concat(page.items), page.next];
  }
  const measures = Object.keys(MEASURES).filter((measure) => measure !== "cost" || sum(rows, "cost"));
  const figure = (group, measure) =>
    sum(group, measure).toLocaleString(undefined, { maximumFractionDigits: 4 });
  const tile = (measure) =>
    h("div.box", null, h("dt", null, MEASURES[measure]), h("dd", null, figure(rows, measure)));
  const byDate = Map.groupBy(rows, (row) => row.date);
  const bar = (date) => ({
    label: day(date),
    values: ["totalInputTokens", "totalOutputTokens"].map((measure) => sum(byDate.get(date) ?? [], measure)),
  });
  const breakdown = (heading, field) => {
    const groups = [...Map.groupBy(rows, (row) => row[field] ?? "None")];
    const cells = groups.map(([name, group]) => [name, ...measures.map((measure) => figure(group, measure))]);
    return h("div.figures", null, table([heading, ...measures.map((measure) => MEASURES[measure])], cells));
  };
  return [
    h("dl.tiles", null, measures.map(tile)),
    barChart("Tokens per day (UTC)", ["Input", "Output"], dates.map(bar)),
    rows.length > 0 && [breakdown("Model", "model"), breakdown("User", "userId")],
  ];
}

function sum(rows, measure) {
  return rows.reduce((total, row) => total + row[measure], 0);
}
