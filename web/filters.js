// The bar of filters.

import { fill, make, part } from "./dom.js";
import { parseTime } from "./format.js";
import { moduleRows, plainRows, processRows } from "./rows.js";
import { UNFILTERED, go } from "./state.js";

/** @param {import("./state.js").State} state */
export function isFiltered(state) {
  return Object.keys(UNFILTERED).some((name) => state[/** @type {keyof typeof state} */ (name)] !== null);
}

export function clearButton() {
  return make("button", { type: "button", onclick: () => go(UNFILTERED) }, "Clear filters");
}

/**
 * @param {string} label
 * @param {"event" | "process" | "thread" | "cpu" | "module"} field
 * @param {[number | null, string][]} options
 */
function choiceFilter(label, field, options) {
  const select = make("select", { name: field });
  for (const [value, text] of options) select.add(new Option(text, String(value ?? "")));
  // A thread belongs to one process, so it can't outlast a change of process.
  const implied = field === "process" ? { thread: null } : {};
  select.onchange = () => go({ ...implied, [field]: select.value === "" ? null : Number(select.value) });
  const element = make("label", "", label, select);
  return {
    element,
    show(/** @type {import("./tally.js").Scene} */ { state, tally }) {
      select.value = String(field === "event" ? tally.event : (state[field] ?? ""));
      select.classList.toggle("set", field !== "event" && state[field] !== null);
    },
  };
}

/** @param {import("./spans.js").Span[]} spans */
function markFilters(spans) {
  const [names, select] = [new Set(spans.flatMap(({ name }) => name ?? [])), make("select", { name: "span" })];
  select.add(new Option("all", ""));
  for (const name of [...names].slice(0, 1000).sort()) select.add(new Option(name, name));
  select.onchange = () => go({ span: select.value });
  const request = make("button", {
    type: "button",
    className: "set",
    title: "Remove this filter",
    onclick: () => go({ request: null }),
  });
  return {
    element: make("label", { hidden: spans.length === 0 }, "Span", select, request),
    show(/** @type {import("./tally.js").Scene} */ { state }) {
      select.value = state.span ?? "";
      select.classList.toggle("set", state.span !== null);
      Object.assign(request, { hidden: state.request === null, textContent: `Request ${state.request} ×` });
    },
  };
}

/** @param {string} label @param {"from" | "to"} field @param {number} unset in nanoseconds */
function timeFilter(label, field, unset) {
  const input = make("input", { type: "text", name: field, placeholder: `${+(unset / 1e9).toFixed(2)} s` });
  input.oninput = () => input.setCustomValidity("");
  input.onchange = () => {
    const time = parseTime(input.value);
    if (time !== null || input.value.trim() === "") return go({ [field]: time });
    input.setCustomValidity("Write a time since the start, like 1.5 s or 200 ms");
    input.reportValidity();
  };
  return {
    element: make("label", "", label, input),
    show(/** @type {import("./tally.js").Scene} */ { state: { [field]: time } }) {
      input.value = time === null ? "" : `${time / 1e6} s`;
      input.classList.toggle("set", time !== null);
    },
  };
}

/** Offers what `everything` has, the costliest first. Gives a function that shows a scene's settings. @param {import("./tally.js").Scene} everything */
export function filterBar(everything) {
  const { events, processes, threads, modules, duration } = everything.profile;
  /** @param {import("./rows.js").EventRow[]} rows @param {(key: number) => string} name @returns {[number | null, string][]} */
  const options = (rows, name, shift = 0) => [
    [null, "all"],
    ...rows
      .filter((row) => row.samples.some(Boolean) && row.key >= shift)
      .map(({ key }) => /** @type {[number, string]} */ ([key - shift, name(key - shift)])),
  ];
  const cpus = plainRows(everything, "cpus").sort((a, b) => a.key - b.key);
  const controls = [
    choiceFilter(
      "Event",
      "event",
      events.map(({ name }, index) => [index, name]),
    ),
    choiceFilter(
      "Process",
      "process",
      options(processRows(everything), (key) => `${processes[key].label} (${processes[key].pid})`),
    ),
    choiceFilter(
      "Thread",
      "thread",
      options(plainRows(everything, "threads"), (key) => `${threads[key].name} (${threads[key].tid})`),
    ),
    choiceFilter("CPU", "cpu", options(cpus, String, 1)),
    choiceFilter(
      "Module",
      "module",
      options(moduleRows(everything), (key) => modules[key].name),
    ),
    markFilters(everything.profile.spans),
    timeFilter("From", "from", 0),
    timeFilter("to", "to", duration),
  ];
  const idle = make("input", { type: "checkbox", onchange: () => go({ idle: idle.checked ? 1 : null }) });
  const hasIdle = everything.profile.samples.isIdle.includes(1);
  const clear = clearButton();
  fill(
    part("filters"),
    ...controls.map(({ element }) => element),
    hasIdle && make("label", "", idle, "Idle threads"),
    clear,
  );
  part("filters").onsubmit = (event) => event.preventDefault();

  return (/** @type {import("./tally.js").Scene} */ scene) => {
    for (const control of controls) control.show(scene);
    idle.checked = scene.state.idle === 1;
    clear.hidden = !isFiltered(scene.state);
  };
}
