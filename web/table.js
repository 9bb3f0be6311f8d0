// A table that sorts, takes the keyboard, and only builds the rows that are scrolled to.

import { fill, make } from "./dom.js";
import { go } from "./state.js";

/**
 * @template R
 * @typedef {object} Column
 * @property {string} name
 * @property {"name" | "aside" | "number" | "count" | "gauge"} style
 * @property {(row: R) => number | string} value what it sorts by
 * @property {(row: R) => import("./dom.js").Child} [show] if not the value itself
 * @property {number} [whole] what fills a gauge
 */

/**
 * @template R
 * @typedef {object} Behaviour
 * @property {string} [sort] the state's, if the table can be sorted
 * @property {(row: R, isByKey: boolean) => void} [pick] on a click, or on arriving by an arrow key
 * @property {(row: R) => void} [open] on Enter or a double click, and without `pick` on a click
 * @property {(row: R, key: string) => number | undefined} [press] handles another key, and gives the row to go to
 * @property {(row: R) => boolean} [isChosen]
 */

const ROWS_AT_ONCE = 80;

/** Numbers fall and text rises, unless `sort` turns that round. @template R @param {R[]} rows @param {Column<R>} column */
function sortedBy(rows, { value }, isTurned = false) {
  const compare = (/** @type {R} */ a, /** @type {R} */ b) => {
    const [first, second] = [value(a), value(b)];
    return typeof first === "number" ? Number(second) - first : first.localeCompare(String(second));
  };
  return rows.toSorted(isTurned ? (a, b) => compare(b, a) : compare);
}

/** @template R @param {Column<R>} column @param {R} row */
function tableCell(column, row) {
  const value = column.value(row);
  const cell = make("td", column.style, column.show ? column.show(row) : String(value));
  if (column.whole) cell.style.setProperty("--share", String(Number(value) / column.whole));
  cell.title = typeof value === "number" ? value.toLocaleString("en-US") : value;
  return cell;
}

/** @template R @param {string} label @param {R[]} rows @param {Column<R>[]} columns @param {Behaviour<R>} behaviour */
export function table(label, rows, columns, { sort, pick, open, press, isChosen } = {}) {
  const isTurned = sort?.startsWith("-");
  const ordering =
    sort === undefined ? undefined : (columns.find(({ name }) => name === sort.replace(/^-/, "")) ?? columns[0]);
  if (ordering) rows = sortedBy(rows, ordering, isTurned);
  const heading = (/** @type {Column<R>} */ column) => {
    const onclick = () => go({ sort: (column === ordering && !isTurned ? "-" : "") + column.name });
    const cell = make("th", column.style, ordering ? make("button", { onclick }, column.name) : column.name);
    const isText = column.style === "name" || column.style === "aside";
    if (column === ordering) cell.ariaSort = isText === isTurned ? "descending" : "ascending";
    return cell;
  };
  const body = make("tbody");
  const element = make("table", { ariaLabel: label }, make("thead", "", make("tr", "", ...columns.map(heading))), body);

  element.classList.toggle(
    "crowded",
    columns.filter(({ style }) => style === "number" || style === "count").length > 3,
  );

  const mark = () =>
    Array.from(body.rows, (line, at) => line.classList.toggle("chosen", isChosen?.(rows[at]) ?? false));
  const nearEnd = new IntersectionObserver(
    (seen) => seen.some((it) => it.isIntersecting) && build(body.rows.length + ROWS_AT_ONCE),
  );
  const build = (/** @type {number} */ count) => {
    for (const row of rows.slice(body.rows.length, count)) {
      const line = body.appendChild(make("tr", "", ...columns.map((column) => tableCell(column, row))));
      if (pick || open) line.tabIndex = line.previousSibling ? -1 : 0;
    }
    nearEnd.disconnect();
    if (body.rows.length < rows.length) for (const line of [...body.rows].slice(-10)) nearEnd.observe(line);
    mark();
  };
  const focus = (/** @type {number} */ at) => {
    build(at + ROWS_AT_ONCE / 2);
    body.rows[at].focus();
  };
  const indexOf = (/** @type {Event} */ { target }) =>
    /** @type {Element} */ (target).closest("tr")?.sectionRowIndex ?? -1;

  body.onclick = (event) => {
    const row = rows[indexOf(event)];
    if (!row || /** @type {Element} */ (event.target).closest("a")) return;
    if (pick) pick(row, false);
    else open?.(row);
  };
  body.ondblclick = (event) => pick && rows[indexOf(event)] && open?.(rows[indexOf(event)]);
  body.onkeydown = (event) => {
    const at = indexOf(event);
    if (event.altKey || event.ctrlKey || event.metaKey || event.target !== body.rows[at]) return;
    if (event.key === "Enter") return open?.(rows[at]);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 20, PageUp: -20, Home: -at, End: 1000 }[event.key];
    const next = step === undefined ? press?.(rows[at], event.key) : Math.max(0, Math.min(rows.length - 1, at + step));
    if (next === undefined) return;
    event.preventDefault();
    focus(next);
    pick?.(rows[next], true);
  };
  build(ROWS_AT_ONCE);

  return {
    element,
    refresh: mark,
    /** Shows other rows, with the keyboard on one of them. @param {R[]} others @param {number} at */
    replace(others, at) {
      const count = body.rows.length;
      rows = others;
      fill(body);
      build(count + ROWS_AT_ONCE / 2);
      focus(at);
    },
  };
}
