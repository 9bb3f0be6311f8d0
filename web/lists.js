// The panels that are tables. Each row leads one level down: from a process to its modules, their functions, their lines.

import {
  eventColumns,
  functionColumns,
  gaugeColumns,
  idColumn,
  percentColumn,
  searcher,
  selectsFunction,
  weightColumn,
} from "./columns.js";
import { calledRows, callsColumn, keptEdges } from "./calls.js";
import { emptyState, make } from "./dom.js";
import { showWeight } from "./format.js";
import {
  criticalRows,
  functionTotals,
  hotspotRows,
  moduleRows,
  neighbourRows,
  plainRows,
  processRows,
  subjectRow,
  waitRows,
} from "./rows.js";
import { go } from "./state.js";
import { table } from "./table.js";
import { sumOf } from "./tally.js";

/**
 * @typedef {import("./tally.js").Scene} Scene
 * @typedef {{ element: HTMLElement, refresh?: () => void }} Panel `refresh` follows a change of selection or theme.
 * @typedef {(scene: Scene, limit?: number) => Panel} List With a limit, it is an extract that can't be sorted.
 */

/**
 * @template R
 * @param {Scene} scene
 * @param {number | undefined} limit
 * @param {[string, R[], import("./table.js").Column<R>[], import("./table.js").Behaviour<R>]} content
 * @returns {Panel}
 */
export function listing(scene, limit, ...[label, rows, columns, behaviour]) {
  if (limit) return table(label, rows.slice(0, limit), columns, behaviour);
  const [matches, texts] = [searcher(scene), columns.filter(({ style }) => style === "name" || style === "aside")];
  const found = scene.state.search
    ? rows.filter((row) => texts.some(({ value }) => matches(String(value(row)))))
    : rows;
  if (found.length > 0) return table(label, found, columns, { ...behaviour, sort: scene.state.sort });
  const reason = scene.state.search ? `No row has “${scene.state.search}” in it.` : "The filters keep none.";
  return { element: emptyState(`No ${label.toLowerCase()}`, reason) };
}

/** Idle threads count here, so the whole is that of all tasks. @param {Scene} scene */
function taskGauges(scene) {
  return gaugeColumns(scene, "Share", "own", sumOf(scene.tally.chosen.threads.weights));
}

/** @type {List} */
export function processList(scene, limit) {
  const { processes } = scene.profile;
  const hasTimes = processes.some(({ start }) => start);
  /** @param {string} name @param {"start" | "elapsed"} field */
  const time = (name, field) =>
    weightColumn(name, (/** @type {{ key: number }} */ { key }) => processes[key][field] ?? 0, "nanoseconds");
  /** @type {import("./table.js").Column<{ key: number }>} */
  const commandColumn = { name: "Command line", style: "aside", value: ({ key }) => processes[key].command ?? "" };
  return listing(
    scene,
    limit,
    "Processes",
    processRows(scene),
    [
      ...taskGauges(scene),
      ...eventColumns(scene),
      ...callsColumn(scene, ([process]) => process),
      ...(hasTimes ? [time("Start", "start"), time("Elapsed", "elapsed")] : []),
      idColumn("PID", (key) => processes[key].pid),
      ...(limit ? [] : [idColumn("Parent", (key) => processes[key].ppid ?? -1)]),
      { name: "Process", style: "name", value: ({ key }) => processes[key].label },
      ...(limit ? [] : [commandColumn]),
    ],
    { open: ({ key }) => go({ view: "module", process: key }) },
  );
}

/** @type {List} */
export function threadList(scene, limit) {
  const [{ threads, processes, waitEvent, wallEvent }, { preempted }] = [scene.profile, scene.tally];
  /** @type {[string, (row: import("./rows.js").EventRow) => number][]} */
  const states =
    waitEvent === null || wallEvent === null
      ? []
      : [
          ["running", ({ weights }) => weights[wallEvent] - weights[waitEvent]],
          ["blocked", ({ weights, key }) => weights[waitEvent] - preempted[key]],
          ["preempted", ({ key }) => preempted[key]],
        ];
  return listing(
    scene,
    limit,
    "Threads",
    plainRows(scene, "threads"),
    [
      ...taskGauges(scene),
      ...eventColumns(scene),
      ...states.map(([name, value]) => weightColumn(name, value, "nanoseconds")),
      idColumn("TID", (key) => threads[key].tid),
      { name: "Thread", style: "name", value: ({ key }) => threads[key].name },
      { name: "Process", style: "aside", value: ({ key }) => processes[threads[key].process].label },
    ],
    { open: ({ key }) => go({ view: "hotspot", thread: key }) },
  );
}

/** @type {List} */
export function moduleList(scene, limit) {
  const { modules } = scene.profile;
  return listing(
    scene,
    limit,
    "Modules",
    moduleRows(scene),
    [
      ...gaugeColumns(scene, "Self", "own"),
      percentColumn("Total", "total", scene.tally.weight),
      ...eventColumns(scene),
      ...callsColumn(scene, ([, , callee]) => scene.profile.functions[callee].module),
      { name: "Module", style: "name", value: ({ key }) => modules[key].name },
      { name: "Names from", style: "aside", value: ({ key }) => modules[key].names },
      { name: "Path", style: "aside", value: ({ key }) => modules[key].path },
    ],
    { open: ({ key }) => go({ view: "hotspot", module: key }) },
  );
}

/** @type {List} */
export function hotspotList(scene, limit) {
  const { profile, tally } = scene;
  const waits =
    profile.waitEvent === null || profile.waitEvent === tally.event || limit
      ? null
      : functionTotals(scene, tally.waitTotals());
  const { open, ...selects } = selectsFunction(scene);
  return listing(
    scene,
    limit,
    "Hotspots",
    hotspotRows(scene),
    [
      ...gaugeColumns(scene, "Self", "own"),
      percentColumn("Total", "total", tally.weight),
      ...eventColumns(scene),
      ...(waits
        ? [weightColumn("Waiting", (/** @type {{ key: number }} */ { key }) => waits[key], "nanoseconds")]
        : []),
      ...functionColumns(scene),
    ],
    limit ? { open } : { open, ...selects },
  );
}

/** @type {List} */
export function waitList(scene, limit) {
  const rows = waitRows(scene);
  const whole = rows.reduce((sum, { own }) => sum + own, 0);
  return listing(
    scene,
    limit,
    "Waits",
    rows,
    [
      gaugeColumns(scene, "Share", "own", whole)[0],
      weightColumn("Time", (/** @type {typeof rows[0]} */ { own }) => own, "nanoseconds"),
      weightColumn("Count", (/** @type {typeof rows[0]} */ { count }) => count, "count"),
      weightColumn("Longest", (/** @type {typeof rows[0]} */ { longest }) => longest, "nanoseconds"),
      { name: "Kind", style: "aside", value: ({ kind }) => kind },
      { name: "Object", style: "name", value: ({ object }) => object },
      functionColumns(scene)[0],
    ],
    { open: ({ key }) => go({ view: "callers", function: key, event: scene.profile.waitEvent }) },
  );
}

/** @type {List} */
export function callList(scene, limit) {
  if (!keptEdges(scene)) {
    return {
      element: emptyState(
        "No counts under these filters",
        "Calls are counted for whole processes, so only the filters of process and module keep them.",
      ),
    };
  }
  const [rows, { unit }] = [calledRows(scene), scene.tally];
  /** @param {string} name @param {"own" | "total"} cost @returns {import("./table.js").Column<typeof rows[0]>} */
  const each = (name, cost) => ({
    name,
    style: "count",
    value: (row) => row[cost] / row.calls,
    show: (row) => row[cost] > 0 && showWeight(Math.round(row[cost] / row.calls), unit),
  });
  const counts = callsColumn(scene, ([, , callee]) => callee);
  const columns = [
    ...counts,
    ...gaugeColumns(scene, "Self", "own"),
    each("Self a call", "own"),
    each("Total a call", "total"),
    ...functionColumns(scene),
  ];
  return listing(scene, limit, "Calls", rows, columns, { open: ({ key }) => go({ view: "callers", function: key }) });
}

/**
 * Total cost first, for rows that lie on a path of calls.
 * @param {Scene} scene
 * @param {ReturnType<typeof callsColumn>} calls
 */
export function pathColumns(scene, calls = []) {
  return [
    ...gaugeColumns(scene, "Total", "total"),
    percentColumn("Self", "own", scene.tally.weight),
    ...calls,
    ...functionColumns(scene),
  ];
}

/** @param {Scene} scene @returns {Panel} */
export function criticalPath(scene) {
  return table(
    "Critical path",
    criticalRows(scene),
    pathColumns(
      scene,
      callsColumn(scene, ([, , callee]) => callee),
    ),
    selectsFunction(scene),
  );
}

/** @param {Scene} scene @returns {Panel} */
export function callersAndCallees(scene) {
  const subject = subjectRow(scene);
  const { callers, callees } = neighbourRows(scene, subject.key);
  /** @type {Record<string, (edge: import("./calls.js").Edge) => number | false>} */
  const ends = {
    Callers: ([, caller, callee]) => callee === subject.key && caller,
    Function: ([, , callee]) => callee,
    Callees: ([, caller, callee]) => caller === subject.key && callee,
  };
  // A call that is counted may never have been sampled.
  for (const [rows, end] of /** @type {const} */ ([
    [callers, ends.Callers],
    [callees, ends.Callees],
  ])) {
    const unsampled = new Set(keptEdges(scene)?.map(end)).difference(new Set(rows.map(({ key }) => key)));
    for (const key of unsampled) if (key !== false) rows.push({ key, own: 0, total: 0 });
  }
  const follows = { open: (/** @type {{ key: number }} */ { key }) => go({ function: key }) };
  /** @param {string} title @param {import("./rows.js").Row[]} rows @param {import("./table.js").Behaviour<{ key: number }>} behaviour */
  const section = (title, rows, behaviour) => [
    make("h3", "", title),
    rows.length > 0
      ? table(title, rows, pathColumns(scene, callsColumn(scene, ends[title])), behaviour).element
      : make("p", "remark", "None were sampled."),
  ];
  const own = { open: selectsFunction(scene).open, isChosen: () => true };
  const sections = [
    section("Callers", callers, follows),
    section("Function", [subject], own),
    section("Callees", callees, follows),
  ];
  return { element: make("div", "sections", ...sections.flat()) };
}
