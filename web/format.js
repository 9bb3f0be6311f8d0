// Numbers as text, in the same style as the terminal's tables.

/** @typedef {"nanoseconds" | "count"} Unit */

const grouped = new Intl.NumberFormat("en-US");

/** @param {number} value @param {string[]} units each a thousand times the last */
function threeDigits(value, units) {
  let unit = 0;
  for (; value >= 999.5 && unit + 1 < units.length; unit++) value /= 1000;
  return value.toFixed(unit === 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2) + units[unit];
}

/** @param {number} nanoseconds */
export function showTime(nanoseconds) {
  return nanoseconds === 0 ? "0" : threeDigits(nanoseconds, [" ns", " µs", " ms", " s"]);
}

/** @param {number} weight @param {Unit} unit */
export function showWeight(weight, unit) {
  if (unit === "nanoseconds") return showTime(weight);
  return weight < 100_000 ? grouped.format(weight) : threeDigits(weight, ["", " K", " M", " G", " T"]);
}

/** @param {number} part @param {number} whole */
export function showPercent(part, whole) {
  return `${(whole === 0 ? 0 : (100 * part) / whole).toFixed(1)}%`;
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${grouped.format(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** `name.c:12`, or as much of that as is known. @param {string | undefined} path @param {number} line */
export function showPlace(path, line) {
  return path === undefined ? "" : path.slice(path.lastIndexOf("/") + 1) + (line > 0 ? `:${line}` : "");
}

/** Microseconds from text like `1.5`, `1,5 s` or `20ms`, or null. @param {string} text */
export function parseTime(text) {
  const match = /^(\d+\.?\d*|\.\d+)(us|µs|ms|s|m|min|)$/.exec(text.toLowerCase().replace(/\s/g, "").replace(",", "."));
  const scale = { us: 1, µs: 1, ms: 1e3, m: 60e6, min: 60e6 }[match?.[2] ?? ""] ?? 1e6;
  return match && Math.round(Number(match[1]) * scale);
}
