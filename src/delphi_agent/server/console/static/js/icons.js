import { svg } from "./dom.js";

// Strokes on a grid of 24.
const PATHS = {
  alert: "M12 4 21 20H3zM12 10v4M12 17v.1",
  audit: "M6 3h12v18H6zM9.5 8h5M9.5 12h5M9.5 16h3",
  back: "M9 5 4 10l5 5M4 10h10a5 5 0 0 1 0 10h-3",
  chart: "M5 20v-7M12 20V5M19 20V9",
  check: "m5 12.5 4.5 4.5L19 7",
  chevron: "m9 6 6 6-6 6",
  circle: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16",
  close: "M6 6l12 12M18 6 6 18",
  compact: "M4 12h16M12 2v6M9 5l3 3 3-3M12 22v-6M9 19l3-3 3 3",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  crew: "M9 4a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7M3 20a6 6 0 0 1 12 0M16 4.5a3.5 3.5 0 0 1 0 6M18 15a6 6 0 0 1 3 5",
  down: "M12 5v14M6 13l6 6 6-6",
  download: "M12 4v11M7 10l5 5 5-5M5 20h14",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  folder: "M3 6h6l2 2h10v11H3z",
  fork: "M7 3v18M7 15c0-5 10-2 10-8V3",
  image: "M4 5h16v14H4zM4 16l5-5 7 8M14 16l2-2 4 4M15.5 9v.1",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  menu: "M4 7h16M4 12h16M4 17h16",
  panel: "M3 5h18v14H3zM15 5v14",
  plan: "M4 6.5 5.5 8l3-3M4 16.5 5.5 18l3-3M12 7h8M12 17h8",
  plus: "M12 5v14M5 12h14",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14M16 16l4 4",
  shield: "M12 3 5 6v6c0 4 3 7 7 9 4-2 7-5 7-9V6z",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M7 7h10v10H7z",
  terminal: "m5 7 5 5-5 5M13 17h6",
  theme: "M20 14A8 8 0 1 1 10 4a7 7 0 0 0 10 10",
  tool: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  up: "M12 19V5M6 11l6-6 6 6",
  upload: "M12 15V4M7 9l5-5 5 5M5 20h14",
};

export function icon(name) {
  const attributes = { class: `icon icon-${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}
