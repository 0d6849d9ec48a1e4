import { h } from "../dom.js";
import { compact } from "../format.js";

const GRID_LINES = 4;
const MOST_LABELS = 7;

/** Stacked bars. Each of `bars` has a `label` and one of its `values` for each of the `series`. */
export function barChart(title, series, bars) {
  const top = roundUp(Math.max(...bars.map(({ values }) => values.reduce((sum, value) => sum + value))));
  const every = Math.ceil(bars.length / MOST_LABELS);
  const part = (value, index) => {
    const element = h(`div.series-${index}`);
    element.style.height = `${(100 * value) / top}%`;
    return element;
  };
  const bar = ({ label, values }, index) => {
    const text = `${label}: ${values.map((value, n) => `${value.toLocaleString()} ${series[n].toLowerCase()}`).join(", ")}`;
    const tick = (bars.length - 1 - index) % every === 0 && h("span", null, label);
    return h("div.bar", { role: "img", "aria-label": text, title: text }, values.map(part), tick);
  };
  const gridLine = (_, n) => h("div", null, h("span", null, compact(top - (top * n) / GRID_LINES)));
  const legend = series.map((name, index) => h("span.legend", null, h(`i.series-${index}`), name));
  return h(
    "figure.box",
    null,
    h("figcaption", null, h("h2", null, title), legend),
    h(
      "div.chart",
      null,
      h("div.grid", { "aria-hidden": "true" }, Array.from({ length: GRID_LINES + 1 }, gridLine)),
      bars.map(bar),
    ),
  );
}

/** A top for the scale at which the grid lines fall on round numbers. */
function roundUp(most) {
  const step = Math.max(1, most / GRID_LINES);
  const power = 10 ** Math.floor(Math.log10(step));
  return [1, 2, 3, 5, 10].find((factor) => factor * power >= step) * power * GRID_LINES;
}
