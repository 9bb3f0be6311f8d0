// The columns and the behaviour that several tables share.

import { make, tinted } from "./dom.js";
import { showPercent, showPlace, showWeight } from "./format.js";
import { go, linkTo } from "./state.js";

/** @import { EventRow, Row } from "./rows.js" */
/** @import { Column } from "./table.js" */

/** @template R @param {string} name @param {(row: R) => number} value @param {import("./format.js").Unit} unit @returns {Column<R>} */
export function weightColumn(name, value, unit) {
  return { name, style: "number", value, show: (row) => (value(row) > 0 ? showWeight(value(row), unit) : "") };
}

/**
 * A pid or a tid. That of a row which stands for no task is below 0, and isn't shown.
 * @param {string} name
 * @param {(key: number) => number} id
 * @returns {Column<{ key: number }>}
 */
export function idColumn(name, id) {
  return { name, style: "number", value: ({ key }) => id(key), show: ({ key }) => (id(key) < 0 ? "" : `${id(key)}`) };
}

/** @param {string} name @param {"own" | "total"} cost @param {number} whole @returns {Column<Row>} */
export function percentColumn(name, cost, whole) {
  return {
    name,
    style: "number",
    value: (row) => row[cost],
    show: (row) => (row[cost] > 0 ? showPercent(row[cost], whole) : ""),
  };
}

/**
 * One cost as a gauge, and in its unit.
 * @param {import("./tally.js").Scene} scene
 * @param {string} name
 * @param {"own" | "total"} cost
 * @returns {Column<Row>[]}
 */
export function gaugeColumns({ profile, tally }, name, cost, whole = tally.weight) {
  const heading =
    tally.unit === "nanoseconds" && profile.events.length === 1 ? "Time" : profile.events[tally.event].name;
  return [
    { ...percentColumn(name, cost, whole), style: "gauge", whole },
    weightColumn(heading, (/** @type {Row} */ row) => row[cost], tally.unit),
  ];
}

/** The other events, and the ratios between them. @param {import("./tally.js").Scene} scene @returns {Column<EventRow>[]} */
export function eventColumns({ profile, tally }) {
  const others = profile.events.flatMap(({ name, unit }, index) =>
    tally.events[index] && ![tally.event, profile.waitEvent, profile.wallEvent].includes(index)
      ? [weightColumn(name, (/** @type {EventRow} */ row) => row.weights[index], unit)]
      : [],
  );
  const ratios = profile.ratios.map(({ name, dividend, divisor, isPercent, least }) => {
    const value = (/** @type {EventRow} */ { weights, samples, runts }) =>
      [dividend, divisor].every((event) => samples[event] - runts[event] >= least)
        ? weights[dividend] / weights[divisor]
        : 0;
    const show = (/** @type {EventRow} */ row) =>
      value(row) === 0 ? "" : isPercent ? showPercent(value(row), 1) : value(row).toFixed(2);
    return /** @type {Column<EventRow>} */ ({ name, style: "number", value, show });
  });
  // More would squeeze out the names. The event filter reaches the rest.
  return [...others.slice(0, 4), ...ratios];
}

/** A function's name, module and source. @param {import("./tally.js").Scene} scene @returns {Column<{ key: number }>[]} */
export function functionColumns({ profile: { functions, modules, files } }) {
  const place = (/** @type {{ key: number }} */ { key }) =>
    showPlace(files[functions[key].file ?? -1], functions[key].line);
  return [
    {
      name: "Function",
      style: "name",
      value: ({ key }) => functions[key].name,
      show: ({ key }) => tinted(functions[key].origin, functions[key].short ?? functions[key].name),
    },
    { name: "Module", style: "aside", value: ({ key }) => modules[functions[key].module ?? -1]?.name ?? "" },
    {
      name: "Source",
      style: "aside",
      value: place,
      show: (row) =>
        place(row) && make("a", { href: linkTo({ view: "source", function: row.key }), tabIndex: -1 }, place(row)),
    },
  ];
}

/** A click selects a row's function, and Enter opens its source. @param {import("./tally.js").Scene} scene */
export function selectsFunction(scene) {
  return {
    pick: (/** @type {{ key: number }} */ { key }, isByKey = false) => go({ function: key }, isByKey),
    open: (/** @type {{ key: number }} */ { key }) => go({ view: "source", function: key }),
    isChosen: (/** @type {{ key: number }} */ { key }) => key === scene.state.function,
  };
}

/** Whether a name has what was typed into the search box, in any case. @param {import("./tally.js").Scene} scene */
export function searcher({ state }) {
  const wanted = state.search.trim().toLowerCase();
  return (/** @type {string} */ name) => name.toLowerCase().includes(wanted);
}
