// Unpacks the profile that `src/views/page/` packed.

import { mergeByFunction, treeOf } from "./call-tree.js";
import { unpackSpans } from "./spans.js";

/**
 * @typedef {object} Code
 * @property {[file: number, first: number, count: number][]} runs of source lines
 * @property {{ address: number, loops: number, instructions: [distance: number, text: string, line: number][] }[]} blocks
 * @property {string[]} notes
 *
 * @typedef {object} FunctionInfo or a label that stands in a stack
 * @property {string} name
 * @property {string | null} short a form of a long name that keeps its end
 * @property {boolean} isCut
 * @property {number | null} module
 * @property {number | null} file
 * @property {number} line
 * @property {string} origin
 * @property {boolean} isRuntime
 * @property {boolean} isGeneric a wait in it is put down to its caller
 * @property {{ kind: string, object: string | null } | null} wait
 * @property {Code | null} code
 *
 * @typedef {object} ProcessInfo
 * @property {number} pid
 * @property {string} name
 * @property {string} label its name, and what tells it from its namesakes
 * @property {string | null} command
 * @property {number | null} ppid
 * @property {number | null} start
 * @property {number | null} elapsed
 *
 * @typedef {object} Tables
 * @property {string} target
 * @property {number} elapsed
 * @property {number | null} busyCpus
 * @property {[string, string][]} facts
 * @property {{ text: string, next: string }[]} findings
 * @property {boolean} leadsWithWaits
 * @property {{ lost: number }} quality
 * @property {{ text: string, isWarning: boolean }[]} advice
 * @property {number} event the one to start with
 * @property {{ name: string, unit: import("./format.js").Unit }[]} events
 * @property {number[]} runtLimits by event: a sample that weighs less is too small to count as evidence
 * @property {number | null} waitEvent
 * @property {number | null} wallEvent
 * @property {{ name: string, dividend: number, divisor: number, isPercent: boolean, least: number }[]} ratios
 * @property {ProcessInfo[]} processes
 * @property {{ process: number, tid: number, name: string }[]} threads
 * @property {{ name: string, path: string, names: string }[]} modules
 * @property {string[]} files
 * @property {FunctionInfo[]} functions
 * @property {[module: number | null, address: number | null, steps: number[], isNamed: boolean][]} items frames and
 *   labels. Each step is three numbers: a function, a file or -1, and a line.
 * @property {Record<number, Record<number, string>>} texts by file and line
 * @property {number | null} withSource how many functions have source, unless it was left out
 * @property {import("./calls.js").Edge[] | null} edges
 * @property {import("./spans.js").PackedSpans} packedSpans
 * @property {{ event: number, thread: number, node: number, weight: number }[]} unsampled weights without a sample
 * @property {{ thread: number, start: number, length: number, text: string }[]} stalls the rare long waits
 * @property {number} nodeCount
 * @property {number} sampleCount
 *
 * @typedef {Awaited<ReturnType<typeof unpack>>} Profile
 */

/** @param {string} base64 */
async function inflate(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const source = new ReadableStream({ pull: (output) => (output.enqueue(packed), output.close()) });
  return new Uint8Array(await new Response(source.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

/** Reads columns of variable-length numbers, one after the other. @param {Uint8Array} bytes */
function columnReader(bytes) {
  let at = 0;
  return (/** @type {number} */ length) => {
    const column = new Float64Array(length);
    for (let index = 0; index < length; index++) {
      let value = bytes[at] & 127;
      for (let scale = 128; bytes[at++] > 127; scale *= 128) value += (bytes[at] & 127) * scale;
      column[index] = value;
    }
    return column;
  };
}

/** @param {ReturnType<typeof columnReader>} read @param {number} count */
function readStacks(read, count) {
  const [drops, items] = [read(count), read(count)];
  const [parent, key] = [new Int32Array(count + 1), new Int32Array(count + 1)];
  for (let node = 1; node <= count; node++) {
    parent[node] = node - 1;
    for (let drop = drops[node - 1]; drop > 0; drop--) parent[node] = parent[parent[node]];
    key[node] = items[node - 1];
  }
  return treeOf(parent, key);
}

/** In time order. Times are nanoseconds. @param {ReturnType<typeof columnReader>} read @param {Tables} tables */
function readSamples(read, { sampleCount, waitEvent, wallEvent }) {
  const event = new Int32Array(read(sampleCount));
  const waitCount = event.reduce((count, it) => count + Number(it === waitEvent), 0);
  const isMeasured = (/** @type {number} */ kind) => kind === waitEvent || kind === wallEvent;
  const [time, nanoseconds] = [read(sampleCount), read(event.filter(isMeasured).length)];
  for (let index = 0, measured = 0, microseconds = 0; index < sampleCount; index++) {
    microseconds += time[index];
    time[index] = microseconds * 1000 + (isMeasured(event[index]) ? nanoseconds[measured++] : 0);
  }
  const [thread, cpu, stack, span] = [0, 1, 2, 3].map(() => new Int32Array(read(sampleCount)));
  // A CPU or a span is stored as its number plus one, and 0 is none. The last three columns have an entry for each wait.
  return {
    time,
    event,
    thread,
    cpu,
    stack,
    span,
    weight: read(sampleCount),
    waits: read(waitCount),
    longest: read(waitCount),
    isIdle: read(waitCount),
  };
}

/**
 * Few nodes end a stack. Numbering only those, in the order in which they appear, keeps sums by stack in the cache.
 * @param {Int32Array[]} lists of nodes, each of which becomes its stack
 * @param {number} nodes how many there are
 */
function numberStacks(lists, nodes) {
  const [numbers, nodeOf] = [new Int32Array(nodes), /** @type {number[]} */ ([])];
  for (const ends of lists) {
    for (let at = 0; at < ends.length; at++) ends[at] = (numbers[ends[at]] ||= nodeOf.push(ends[at])) - 1;
  }
  return Int32Array.from(nodeOf);
}

/** @param {string} base64 */
export async function unpack(base64) {
  const bytes = await inflate(base64);
  const tablesEnd = 4 + new DataView(bytes.buffer).getUint32(0, true);
  /** @type {Tables} */
  const tables = JSON.parse(new TextDecoder().decode(bytes.subarray(4, tablesEnd)));
  const read = columnReader(bytes.subarray(tablesEnd));
  const stacks = readStacks(read, tables.nodeCount);
  const samples = readSamples(read, tables);
  const functions = tables.items.map(([, , steps]) => steps.filter((_, at) => at % 3 === 0));
  const { calls, callOf: callOfNode } = mergeByFunction(stacks, functions);

  // All by stack. A wait's label ends its stack, but the cost is that of the function above it.
  const unsampledStack = Int32Array.from(tables.unsampled, ({ node }) => node);
  const nodeOf = numberStacks([samples.stack, unsampledStack], stacks.key.length);
  const callOf = nodeOf.map((node) => callOfNode[node]);
  const itemModule = Int32Array.from(tables.items, ([module]) => module ?? -1);
  const leafItem = nodeOf.map((node) => {
    while (node > 0 && itemModule[stacks.key[node]] < 0) node = stacks.parent[node];
    return stacks.key[node];
  });
  const leafModule = leafItem.map((item) => itemModule[item]);
  const leafCall = callOf.map((call) => (tables.functions[calls.key[call]].wait ? calls.parent[call] : call));
  const leafFunction = leafCall.map((call) => calls.key[call]);

  const cpuCount = samples.cpu.reduce((most, cpu) => Math.max(most, cpu), 0) + 1;
  const duration = Math.max(1000, tables.elapsed, (samples.time.at(-1) ?? 0) + 1000);
  const derived = { nodeOf, itemModule, leafItem, leafModule, leafCall, leafFunction, cpuCount, duration };
  const [spans, spansLeftOut] = [unpackSpans(tables.packedSpans), tables.packedSpans.leftOut];
  return { ...tables, ...derived, spans, spansLeftOut, stacks, samples, unsampledStack, calls, callOf };
}
