// Sorts each thread's samples into the timeline's columns of pixels.

/**
 * The weight in each column. `marked` is the part of `running` that has the selected function on its stack.
 * @typedef {Record<"running" | "marked" | "blocked" | "preempted", Float64Array>} Track
 */

/** By thread: the positions of its samples. @param {import("./profile.js").Profile} profile */
export function samplesByThread({ samples, threads }) {
  const counts = new Int32Array(threads.length);
  for (const thread of samples.thread) counts[thread]++;
  const lists = Array.from(counts, (count) => new Int32Array(count));
  for (let at = samples.thread.length - 1; at >= 0; at--) lists[samples.thread[at]][--counts[samples.thread[at]]] = at;
  return lists;
}

/** The event that shows when a thread ran: waiting can't. @param {import("./tally.js").Scene} scene */
export function runningEvent({ profile, tally }) {
  return tally.event === profile.waitEvent ? (profile.wallEvent ?? 0) : tally.event;
}

/** @param {import("./tally.js").Scene} scene */
export function stacksWithSelection({ profile: { calls, callOf }, state }) {
  if (state.function === null) return null;
  const isBelow = new Uint8Array(calls.key.length);
  for (let node = 0; (node = calls.key.indexOf(state.function, node)) > 0; node = calls.end[node]) {
    isBelow.fill(1, node, calls.end[node]);
  }
  return new Uint8Array(callOf.map((call) => isBelow[call]));
}

/** @param {Float64Array} columns @param {number} start in columns @param {number} end @param {number} weight */
function spread(columns, start, end, weight) {
  if (start >= 0 && end <= Math.min(columns.length, Math.floor(start) + 1)) {
    columns[Math.floor(start)] += weight;
    return;
  }
  for (let at = Math.max(0, Math.floor(start)); at < end && at < columns.length; at++) {
    columns[at] += (weight * (Math.min(end, at + 1) - Math.max(start, at))) / (end - start);
  }
}

/**
 * Gives a function that makes a thread's track.
 * @param {import("./tally.js").Scene} scene
 * @param {[number, number]} span in nanoseconds
 * @param {number} count of columns
 * @param {Uint8Array | null} marks by stack
 */
export function trackMaker(scene, [left, right], count, marks) {
  const { samples, calls, callOf, functions, leafModule, waitEvent, wallEvent, events } = scene.profile;
  const { cpu, module } = scene.state;
  const [event, scale] = [runningEvent(scene), count / (right - left)];

  // A tick of a clock stands for the time before it, and measured time starts at its sample.
  const [isTime, lead] = [events[event].unit === "nanoseconds", event === wallEvent ? 0 : 1];

  return (/** @type {Int32Array} */ positions) => {
    const [running, marked, blocked, preempted] = [0, 1, 2, 3].map(() => new Float64Array(count));
    for (let index = 0; index < positions.length; index++) {
      const at = positions[index];
      const kind = samples.event[at];
      if (kind !== event && kind !== waitEvent) continue;
      const stack = samples.stack[at];
      const weight = samples.weight[at];
      const x = (samples.time[at] - left) * scale;
      if ((cpu !== null && samples.cpu[at] !== cpu + 1) || (module !== null && leafModule[stack] !== module)) continue;
      if (kind === waitEvent) {
        const isPreempted = functions[calls.key[callOf[stack]]].wait?.kind === "preempted";
        spread(isPreempted ? preempted : blocked, x, x + weight * scale, weight);
        continue;
      }
      const length = isTime ? weight * scale : 1;
      spread(running, x - length * lead, x + length * (1 - lead), weight);
      if (marks !== null && marks[stack]) spread(marked, x - length * lead, x + length * (1 - lead), weight);
    }
    return { running, marked, blocked, preempted };
  };
}
