// Applies the filters to every sample and sums what is left, by the same rules as `src/query/`.

import { totalsOf } from "./call-tree.js";
import { keptSpans } from "./spans.js";

/**
 * @typedef {{ weights: Float64Array, samples: Float64Array, runts: Float64Array }} Sums
 * @typedef {{ stacks: Sums, threads: Sums, cpus: Sums }} EventSums
 * @typedef {ReturnType<typeof tallySamples>} Tally
 * @typedef {{ profile: import("./profile.js").Profile, state: import("./state.js").State, tally: Tally }} Scene
 */

/** @param {number} length @returns {Sums} */
export function noSums(length) {
  return { weights: new Float64Array(length), samples: new Float64Array(length), runts: new Float64Array(length) };
}

/** @param {Sums} sums @param {number} at @param {number} weight @param {boolean} isRunt */
function charge(sums, at, weight, isRunt) {
  sums.weights[at] += weight;
  if (isRunt) sums.runts[at]++;
  sums.samples[at]++;
}

/** @param {Float64Array} values @param {ArrayLike<number>} groupOf @param {number} groups how many there are */
export function regroup(values, groupOf, groups) {
  const sums = new Float64Array(groups);
  for (let at = 0; at < values.length; at++) if (values[at] > 0) sums[groupOf[at]] += values[at];
  return sums;
}

/** @param {Float64Array} values */
export function sumOf(values) {
  let sum = 0;
  for (let at = 0; at < values.length; at++) sum += values[at];
  return sum;
}

/** @template T @param {() => T} compute @returns {() => T} */
export function once(compute) {
  /** @type {T | undefined} */
  let value;
  return () => (value ??= compute());
}

/** Whether the filters keep a thread. @param {Scene["profile"]} profile @param {Scene["state"]} state @param {number} index */
export function keepsThread(profile, { process, thread }, index) {
  return (thread ?? index) === index && (process === null || profile.threads[index].process === process);
}

/** @param {Scene["profile"]} profile @param {Scene["state"]} state */
export function tallySamples(profile, state) {
  const { samples, stacks, calls, callOf, leafModule, waitEvent, wallEvent, runtLimits } = profile;
  const event = state.event ?? profile.event;
  const isKept = Uint8Array.from(profile.threads, (_, index) => Number(keepsThread(profile, state, index)));
  const spans = keptSpans(profile.spans, state);
  const setsIdleApart = !state.idle && state.thread === null && !spans;
  const [from, to] = [(state.from ?? 0) * 1000, (state.to ?? Infinity) * 1000];
  const [cpu, module] = [(state.cpu ?? -2) + 1, state.module ?? -1];
  /** By event, for those that have any. @type {(EventSums | undefined)[]} */
  const events = profile.events.map(() => undefined);
  const open = () => ({
    stacks: noSums(callOf.length),
    threads: noSums(isKept.length),
    cpus: noSums(profile.cpuCount),
  });
  const [waits, longest] = [0, 1].map(() => new Float64Array(waitEvent === null ? 0 : callOf.length));
  const preempted = new Float64Array(isKept.length);
  const isPreempted = profile.functions.map(({ wait }) => wait?.kind === "preempted");

  /** Idle waits still count in the tables of tasks. @param {number} kind @param {number} at @param {number} weight */
  const add = (kind, at, weight, isSetApart = false) => {
    const sums = (events[kind] ??= open());
    const isRunt = weight < runtLimits[kind];
    charge(sums.threads, samples.thread[at], weight, isRunt);
    if (isSetApart) return;
    charge(sums.stacks, samples.stack[at], weight, isRunt);
    charge(sums.cpus, samples.cpu[at], weight, isRunt);
  };
  for (let at = 0, wait = -1; at < samples.time.length && samples.time[at] < to; at++) {
    const kind = samples.event[at];
    const time = samples.time[at];
    const thread = samples.thread[at];
    const stack = samples.stack[at];
    if (kind === waitEvent) wait++;
    if (!isKept[thread] || (cpu >= 0 && samples.cpu[at] !== cpu) || (module >= 0 && leafModule[stack] !== module))
      continue;
    if (spans !== null && !spans[samples.span[at]]) continue;
    if (kind !== waitEvent && kind !== wallEvent) {
      if (time >= from) add(kind, at, samples.weight[at]);
      continue;
    }
    const weight = Math.min(to, time + samples.weight[at]) - Math.max(from, time);
    if (weight <= 0) continue;
    if (kind === wallEvent) {
      add(kind, at, weight);
      continue;
    }
    const isApart = setsIdleApart && samples.isIdle[wait] === 1;
    add(kind, at, weight, isApart);
    add(wallEvent ?? kind, at, weight, isApart);
    if (isPreempted[calls.key[callOf[stack]]]) preempted[thread] += weight;
    if (isApart) continue;
    // The later part of a wait counts if the earlier ones are cut off.
    waits[stack] += samples.waits[wait] || Number(from > 0 && time <= from);
    longest[stack] = Math.max(longest[stack], samples.longest[wait]);
  }
  // What has no samples has no place or time either, so any filter on those leaves it out.
  const where = [state.from, state.to, state.cpu, state.module, state.process, state.thread, spans];
  if (where.every((filter) => filter === null)) {
    profile.unsampled.forEach(({ event: kind, thread, weight }, at) => {
      const sums = (events[kind] ??= open());
      sums.stacks.weights[profile.unsampledStack[at]] += weight;
      sums.threads.weights[thread] += weight;
      sums.cpus.weights[0] += weight;
    });
  }

  const chosen = events[event] ?? open();
  /** @param {Float64Array} weights by stack */
  const callTotals = (weights) => totalsOf(calls, regroup(weights, callOf, calls.key.length));
  return {
    event,
    unit: profile.events[event].unit,
    events,
    chosen,
    weight: sumOf(chosen.cpus.weights),
    samples: sumOf(chosen.cpus.samples),
    waits,
    longest,
    preempted,
    stackTotals: once(() => totalsOf(stacks, regroup(chosen.stacks.weights, profile.nodeOf, stacks.key.length))),
    callEndings: once(() => regroup(chosen.stacks.weights, profile.leafCall, calls.key.length)),
    callTotals: once(() => callTotals(chosen.stacks.weights)),
    waitTotals: once(() => callTotals(events[waitEvent ?? -1]?.stacks.weights ?? new Float64Array())),
  };
}
