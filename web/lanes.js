// Draws spans under their threads' tracks, a lane for each depth.

import { writeFitting } from "./canvas.js";

/** @import { Span } from "./spans.js" */

export const LANE_HEIGHT = 16;
const MOST_LANES = 3;

/** @param {import("./profile.js").Profile} profile */
export function lanesOf({ spans }) {
  const shown = spans.filter(({ depth }) => depth < MOST_LANES).sort((a, b) => a.start - b.start);
  return {
    count: shown.reduce((most, { depth }) => Math.max(most, depth + 1), 0),
    byThread: Map.groupBy(shown, ({ thread }) => thread),
  };
}

/** @param {Span[]} spans @param {number} lane @param {number} from @param {number} to */
export function spanAt(spans, lane, from, to) {
  return spans.findLast(({ depth, start, elapsed }) => depth === lane && start <= to && from <= start + elapsed);
}

/**
 * @param {import("./canvas.js").Sheet} sheet
 * @param {Span[]} spans in time order
 * @param {Uint8Array | null} kept
 * @param {number} top
 * @param {(time: number) => number} xOf it stops at the edges of the picture
 */
export function paintLanes({ pen, colour }, spans, kept, top, xOf) {
  const painted = Array(MOST_LANES).fill(0);
  for (const { index, depth, start, elapsed, label, failure } of spans) {
    const [left, right, isKept] = [xOf(start), xOf(start + elapsed), kept?.[index + 1] !== 0];
    if (left === right || (right < painted[depth] && failure === null && !(kept && isKept))) continue;
    painted[depth] = right + 1;
    Object.assign(pen, { globalAlpha: isKept ? 1 : 0.3, fillStyle: colour(failure === null ? "span" : "warning") });
    pen.fillRect(left, top + depth * LANE_HEIGHT, Math.max(1, right - left - 1), LANE_HEIGHT - 1);
    pen.fillStyle = colour(failure === null ? "ink" : "paper");
    writeFitting(pen, label, [left + 3, top + (depth + 0.5) * LANE_HEIGHT, right - left - 6]);
  }
}
