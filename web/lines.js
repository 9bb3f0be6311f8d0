// The cost of each line and instruction of one function, as `sampler annotate` counts it.

import { sumOutermost } from "./call-tree.js";
import { regroup } from "./tally.js";

/**
 * @typedef {{ file: number, line: number, text: string | null, own: number, total: number }} Line
 * @typedef {{ address: number, text: string, line: number, own: number }} Instruction
 */

/** No x86 instruction is longer. */
const LONGEST_INSTRUCTION = 15;

/** Self cost includes what was inlined into the function. @param {import("./tally.js").Scene} scene @param {number} subject */
export function annotate({ profile, tally }, subject) {
  const { items, stacks, texts, functions } = profile;
  const { code, file: ownFile } = functions[subject];
  /** @type {Line[]} */
  const lines = [];
  /** @type {Map<string, number>} */
  const positions = new Map();
  const position = (/** @type {number} */ file, /** @type {number} */ line) => {
    const id = `${file}:${line}`;
    if (!positions.has(id))
      positions.set(id, lines.push({ file, line, text: texts[file]?.[line] ?? null, own: 0, total: 0 }) - 1);
    return /** @type {number} */ (positions.get(id));
  };
  for (const [file, first, count] of code?.runs ?? []) for (let at = 0; at < count; at++) position(file, first + at);

  const blocks = (code?.blocks ?? []).map(({ address, loops, instructions }) => {
    let at = address;
    /** @type {Instruction[]} */
    const listed = instructions.map(([distance, text, line]) => ({ address: (at += distance), text, line, own: 0 }));
    return { address, loops, instructions: listed };
  });
  const byAddress = new Map(blocks.flatMap((block) => block.instructions).map((it) => [it.address, it]));

  const weights = regroup(tally.chosen.stacks.weights, profile.leafItem, items.length);
  const lineOf = new Int32Array(items.length).fill(-1);
  let own = 0;
  items.forEach(([, address, steps], item) => {
    const at = steps.findIndex((value, index) => index % 3 === 0 && value === subject);
    if (at < 0) return;
    own += weights[item];
    if (steps[at + 1] >= 0) lines[(lineOf[item] = position(steps[at + 1], steps[at + 2]))].own += weights[item];
    for (let back = 0; address !== null && back < LONGEST_INSTRUCTION; back++) {
      const instruction = byAddress.get(address - back);
      if (!instruction) continue;
      instruction.own += weights[item];
      break;
    }
  });
  const totals = sumOutermost(stacks, tally.stackTotals(), lines.length, (node) => lineOf[stacks.key[node]]);
  lines.forEach((line, at) => (line.total = totals[at]));

  const rank = (/** @type {Line} */ { file }) => (file === ownFile ? -1 : file);
  const shown = lines.filter((line) => line.text !== null || line.total > 0);
  return { own, blocks, lines: shown.sort((a, b) => rank(a) - rank(b) || a.line - b.line) };
}
