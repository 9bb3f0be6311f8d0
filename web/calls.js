// The counted calls that the filters keep, as `src/views/calls.rs` sums them.

import { sumOutermost } from "./call-tree.js";
import { regroup } from "./tally.js";

/** @typedef {[process: number, caller: number, callee: number, count: number]} Edge */

/** Null without counts, or under a filter that they can't follow. @param {import("./tally.js").Scene} scene */
export function keptEdges({ profile: { edges, functions }, state }) {
  if (
    edges === null ||
    [state.thread, state.cpu, state.from, state.to, state.request, state.span].some((it) => it !== null)
  )
    return null;
  return edges.filter(
    ([process, , callee]) =>
      (state.process ?? process) === process && (state.module ?? functions[callee].module) === functions[callee].module,
  );
}

/**
 * A column of calls, or none where there are no counts.
 * @param {import("./tally.js").Scene} scene
 * @param {(edge: Edge) => number | null | false} keyOf gives the key of the row that an edge counts for
 * @returns {import("./table.js").Column<{ key: number }>[]}
 */
export function callsColumn(scene, keyOf) {
  const [edges, sums] = [keptEdges(scene), new Map()];
  for (const edge of edges ?? []) sums.set(keyOf(edge), (sums.get(keyOf(edge)) ?? 0) + edge[3]);
  const show = (/** @type {{ key: number }} */ { key }) => sums.get(key)?.toLocaleString("en-US");
  return edges ? [{ name: "Calls", style: "count", value: ({ key }) => sums.get(key) ?? 0, show }] : [];
}

/** A count leaves out the places where its function was inlined, so the costs do too. @param {import("./tally.js").Scene} scene */
export function calledRows(scene) {
  const [{ items, stacks, leafItem, functions }, tally] = [scene.profile, scene.tally];
  const hostOf = Int32Array.from(items, ([module, , steps]) => (module === null ? -1 : (steps[0] ?? -1)));
  const own = regroup(
    tally.chosen.stacks.weights,
    leafItem.map((item) => hostOf[item]),
    functions.length,
  );
  const total = sumOutermost(stacks, tally.stackTotals(), functions.length, (node) => hostOf[stacks.key[node]]);
  const calls = new Float64Array(functions.length);
  for (const [, , callee, count] of keptEdges(scene) ?? []) calls[callee] += count;
  return Array.from(calls, (count, key) => ({ key, calls: count, own: own[key], total: total[key] })).filter(
    (row) => row.calls > 0,
  );
}
