// Turns a tally into the rows of the tables, as the views of `src/views/` do.

import { childrenOf, mergeByFunction, sumOutermost, totalsOf } from "./call-tree.js";
import { regroup } from "./tally.js";

/**
 * @typedef {import("./tally.js").Scene} Scene
 * @typedef {{ key: number, own: number, total: number }} Row
 * @typedef {Row & { weights: number[], samples: number[], runts: number[] }} EventRow with its self cost in each event
 */

/**
 * @param {Scene} scene
 * @param {"stacks" | "threads" | "cpus"} table of the tally
 * @param {(values: Float64Array) => Float64Array} group
 * @param {Float64Array} [totals] by group, where a row can have callees
 * @returns {EventRow[]}
 */
function eventRows({ tally }, table, group, totals) {
  const weights = tally.events.map((sums) => sums && group(sums[table].weights));
  const samples = tally.events.map((sums) => sums && group(sums[table].samples));
  const runts = tally.events.map((sums) => sums && group(sums[table].runts));
  const rows = [];
  for (let key = 0; key < (weights.find(Boolean)?.length ?? 0); key++) {
    if (!totals?.[key] && ![...samples, ...weights].some((sums) => sums?.[key])) continue;
    const own = weights[tally.event]?.[key] ?? 0;
    const column = (/** @type {Float64Array | undefined} */ values) => values?.[key] ?? 0;
    const byEvent = { weights: weights.map(column), samples: samples.map(column), runts: runts.map(column) };
    rows.push({ key, own, total: totals?.[key] ?? own, ...byEvent });
  }
  return rows.sort((a, b) => b.own - a.own || b.total - a.total);
}

/** @param {Scene} scene */
export function processRows(scene) {
  const { threads, processes } = scene.profile;
  const processOf = threads.map((thread) => thread.process);
  return eventRows(scene, "threads", (values) => regroup(values, processOf, processes.length));
}

/** @param {Scene} scene @param {"threads" | "cpus"} table */
export function plainRows(scene, table) {
  return eventRows(scene, table, (values) => values);
}

/** @param {Scene} scene */
export function moduleRows(scene) {
  const { stacks, modules, itemModule, leafModule } = scene.profile;
  const totals = sumOutermost(
    stacks,
    scene.tally.stackTotals(),
    modules.length,
    (node) => itemModule[stacks.key[node]],
  );
  return eventRows(scene, "stacks", (values) => regroup(values, leafModule, modules.length), totals);
}

/** By function. @param {Scene} scene @param {Float64Array} totals by node of the call tree */
export function functionTotals({ profile: { calls, functions } }, totals) {
  return sumOutermost(calls, totals, functions.length, (node) => calls.key[node]);
}

/** @type {WeakMap<Scene["tally"], EventRow[]>} */
const knownHotspots = new WeakMap();

/** @param {Scene} scene */
export function hotspotRows(scene) {
  const [{ functions, leafFunction }, tally] = [scene.profile, scene.tally];
  let rows = knownHotspots.get(tally);
  if (!rows) {
    const totals = functionTotals(scene, tally.callTotals());
    rows = eventRows(scene, "stacks", (values) => regroup(values, leafFunction, functions.length), totals);
    knownHotspots.set(tally, (rows = rows.filter((row) => !functions[row.key].wait)));
  }
  return rows;
}

/** The selected function, or else the hottest. @param {Scene} scene @returns {Row} */
export function subjectRow(scene) {
  const key = scene.state.function ?? hotspotRows(scene)[0].key;
  return hotspotRows(scene).find((row) => row.key === key) ?? { key, own: 0, total: 0 };
}

/** The cost through each edge that leads to a function or from it. @param {Scene} scene @param {number} subject */
export function neighbourRows({ profile: { calls, functions }, tally }, subject) {
  const { key, parent } = calls;
  /** @param {(node: number) => number} other @returns {Row[]} */
  const edges = (other) =>
    Array.from(sumOutermost(calls, tally.callTotals(), functions.length, other), (total, key) => ({
      key,
      own: 0,
      total,
    }))
      .filter((row) => row.total > 0 && !functions[row.key].wait)
      .sort((a, b) => b.total - a.total);
  return {
    callers: edges((node) => (key[node] === subject ? key[parent[node]] : -1)),
    callees: edges((node) => (key[parent[node]] === subject ? key[node] : -1)),
  };
}

/** The functions below a node of the call tree, the costliest first. @param {Scene} scene @param {number} above */
export function calleeRows({ profile: { calls, functions }, tally }, above) {
  return childrenOf(calls, tally.callTotals(), above)
    .filter((node) => !functions[calls.key[node]].wait)
    .map((node) => ({ key: calls.key[node], own: tally.callEndings()[node], total: tally.callTotals()[node], node }));
}

/** @type {ReturnType<typeof mergeByFunction> | undefined} */
let withoutRecursion;

/** The stack that costs most, once recursion is folded. @param {Scene} scene @returns {Row[]} */
export function criticalRows({ profile, tally }) {
  withoutRecursion ??= mergeByFunction(
    profile.calls,
    profile.functions.map((_, key) => [key]),
    true,
  );
  const { calls, callOf } = withoutRecursion;
  const endings = regroup(tally.callEndings(), callOf, calls.key.length);
  const totals = totalsOf(calls, endings);
  const rows = [];
  const end = endings.reduce((best, weight, node) => (weight > endings[best] ? node : best), 0);
  for (let node = end; node > 0; node = calls.parent[node]) {
    rows.push({ key: calls.key[node], own: endings[node], total: totals[node] });
  }
  return rows.reverse();
}

/** By kind, object, and the program's own function that waited. @param {Scene} scene */
export function waitRows({ profile: { calls, callOf, leafCall, functions, waitEvent }, tally }) {
  /** @type {Map<string, Row & { kind: string, object: string, count: number, longest: number }>} */
  const rows = new Map();
  tally.events[waitEvent ?? -1]?.stacks.weights.forEach((weight, stack) => {
    const wait = weight > 0 && functions[calls.key[callOf[stack]]].wait;
    if (!wait) return;
    /** The innermost function of the stack that passes a test. @param {(it: typeof functions[0]) => boolean} passes */
    const find = (passes) => {
      let node = leafCall[stack];
      while (node > 0 && !passes(functions[calls.key[node]])) node = calls.parent[node];
      return node;
    };
    const node = find((it) => !it.isRuntime && !it.isGeneric) || find((it) => !it.isRuntime) || leafCall[stack];
    // Waiting for a CPU strikes anywhere, so it has one row, under its own label.
    const key = calls.key[wait.kind === "preempted" ? callOf[stack] : node];
    const [kind, object] = [wait.kind, wait.object ?? ""];
    const id = `${key} ${kind} ${object}`;
    const row = rows.get(id) ?? { key, kind, object, own: 0, total: 0, count: 0, longest: 0 };
    row.total = row.own += weight;
    row.count += tally.waits[stack];
    row.longest = Math.max(row.longest, tally.longest[stack]);
    rows.set(id, row);
  });
  return [...rows.values()].sort((a, b) => b.own - a.own);
}
