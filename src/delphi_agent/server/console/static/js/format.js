const COMPACT = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

export const DAY_MS = 86_400_000;

export const compact = (number) => COMPACT.format(number);
export const moment = (iso) => MOMENT.format(new Date(iso));
export const day = (iso) => DAY.format(new Date(iso));

export function age(iso) {
  const minutes = Math.floor((Date.now() - new Date(iso)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB"][power]}`;
}

/** The start of a text, on one line. */
export function excerpt(text, length = 120) {
  const characters = [
    ...text
      .slice(0, 4 * length)
      .replace(/\s+/g, " ")
      .trim(),
  ];
  return characters.slice(0, length).join("") + (characters.length > length ? "…" : "");
}

/** The start of a reply, without the commonest marks of Markdown. */
export function gist(markdown) {
  return excerpt(markdown).replace(/^#+ |\*\*|`/g, "");
}

/** TURN_LIMIT becomes "Turn limit". */
export function words(code) {
  return code[0].toUpperCase() + code.slice(1).toLowerCase().replaceAll("_", " ");
}
