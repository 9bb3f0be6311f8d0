// The flame graph, with the root on top and the costliest callee on the left.

import { childrenOf, sumOutermost } from "./call-tree.js";
import { scrollingCanvas, writeFitting } from "./canvas.js";
import { searcher } from "./columns.js";
import { hideTip, make, showTip, tinted } from "./dom.js";
import { showPercent, showPlace, showWeight } from "./format.js";
import { go } from "./state.js";

/** @typedef {{ node: number, depth: number, left: number, width: number }} Box `left` and `width` are shares of the picture. */

const FRAME_HEIGHT = 19;
const NARROWEST_SHARE = 1 / 2500;
const ORIGINS = {
  program: "program",
  library: "libraries",
  kernel: "kernel",
  generated: "generated code",
  wait: "waiting",
};

/** The callers of `top` take the whole width. @param {import("./tally.js").Scene} scene @param {number} top */
function layOut({ profile: { calls }, tally }, top) {
  const [totals, path] = [tally.callTotals(), [top]];
  while (path[0] > 0) path.unshift(calls.parent[path[0]]);
  /** @type {Box[]} */
  const boxes = path.map((node, depth) => ({ node, depth, left: 0, width: 1 }));
  for (let at = boxes.length - 1; at < boxes.length; at++) {
    let { left } = boxes[at];
    for (const node of childrenOf(calls, totals, boxes[at].node)) {
      const width = totals[node] / totals[top];
      if (width < NARROWEST_SHARE) break;
      boxes.push({ node, depth: boxes[at].depth + 1, left, width });
      left += width;
    }
  }
  return { boxes, topDepth: path.length - 1 };
}

/** @param {import("./tally.js").Scene} scene @param {boolean[]} isMatch by function @param {Box[]} boxes */
function flameLegend({ profile: { calls, functions }, state, tally }, isMatch, boxes) {
  const [matched] = state.search
    ? sumOutermost(calls, tally.callTotals(), 1, (node) => (isMatch[calls.key[node]] ? 0 : -1))
    : [];
  const origins = new Set(boxes.map(({ node }) => functions[calls.key[node]]?.origin));
  return make(
    "div",
    "legend",
    make(
      "span",
      "",
      state.search ? `${showPercent(matched, tally.weight)} matches the search` : "Click a frame to zoom in on it",
    ),
    Boolean(state.zoom) && make("button", { onclick: () => go({ zoom: null }) }, "Reset zoom"),
    ...Object.entries(ORIGINS).map(([origin, text]) => origins.has(origin) && tinted(origin, text)),
  );
}

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
export function flameGraph(scene) {
  const { profile, tally } = scene;
  const [{ calls, functions }, totals] = [profile, tally.callTotals()];
  const { boxes, topDepth } = layOut(scene, totals[scene.state.zoom ?? 0] > 0 ? (scene.state.zoom ?? 0) : 0);
  const isMatch = functions.map(({ name }) => name).map(searcher(scene));
  /** Where the keyboard is. */
  let cursor = boxes[topDepth];

  const canvas = scrollingCanvas(
    "Flame graph. Arrow keys move, and Enter zooms.",
    ({ pen, width, top, height, colour }) => {
      for (const box of boxes) {
        const [x, y, wide, key] = [box.left * width, box.depth * FRAME_HEIGHT, box.width * width, calls.key[box.node]];
        if (y + FRAME_HEIGHT < top || y > top + height) continue;
        const isFaded = box.depth < topDepth || (scene.state.search !== "" && !isMatch[key]);
        const isSelected = key === scene.state.function;
        // Neighbours of one origin differ in shade, which stays the same for a function wherever it is.
        pen.globalAlpha = isSelected ? 1 : isFaded ? 0.22 : 0.62 + ((Math.imul(key, 0x9e3779b1) >>> 24) / 255) * 0.3;
        pen.fillStyle = colour(isSelected ? "accent" : (functions[key]?.origin ?? "gap"));
        pen.fillRect(x, y, wide > 2 ? wide - 1 : wide, FRAME_HEIGHT - 1);
        pen.globalAlpha = 1;
        pen.fillStyle = colour(isSelected ? "paper" : isFaded ? "faint" : "ink");
        writeFitting(pen, functions[key]?.short ?? functions[key]?.name ?? "all", [
          x + 4,
          y + FRAME_HEIGHT / 2,
          wide - 8,
        ]);
        if (box !== cursor || !canvas.element.matches(":focus-visible")) continue;
        Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2 });
        pen.strokeRect(x + 1, y + 1, wide - 3, FRAME_HEIGHT - 3);
      }
    },
  );
  const { element } = canvas;
  canvas.setHeight(((boxes.at(-1)?.depth ?? 0) + 2) * FRAME_HEIGHT);
  requestAnimationFrame(() => (element.scrollTop = Math.max(0, topDepth - 6) * FRAME_HEIGHT));

  const boxAt = (/** @type {MouseEvent} */ event) => {
    const { x, y } = canvas.locate(event);
    const [share, depth] = [x / element.clientWidth, Math.floor(y / FRAME_HEIGHT)];
    return boxes.find((box) => box.depth === depth && box.left <= share && share < box.left + box.width);
  };
  const functionOf = (/** @type {Box} */ { node }) => {
    const key = calls.key[functions[calls.key[node]]?.wait ? calls.parent[node] : node];
    return key < 0 ? null : key;
  };
  const zoomTo = (/** @type {Box | undefined} */ box) =>
    box && go({ zoom: box.node || null, function: functionOf(box) });
  element.onclick = (event) => zoomTo(boxAt(event));
  element.onpointermove = (event) => {
    const node = boxAt(event)?.node;
    if (node === undefined) return hideTip();
    const it = functions[calls.key[node]];
    const cost = (/** @type {number} */ weight) =>
      `${showPercent(weight, tally.weight)} (${showWeight(weight, tally.unit)})`;
    const place = it ? [profile.modules[it.module ?? -1]?.name, showPlace(profile.files[it.file ?? -1], it.line)] : [];
    showTip(event, [
      it?.name ?? "all",
      `total ${cost(totals[node])}, self ${cost(tally.callEndings()[node])}`,
      place.filter(Boolean).join(" · "),
    ]);
  };
  element.onkeydown = (event) => {
    if (event.altKey) return;
    if (event.key === "Enter") return zoomTo(cursor);
    const beside = (/** @type {number} */ step) =>
      [boxes[boxes.indexOf(cursor) + step]].find((box) => box?.depth === cursor.depth);
    const moves = {
      ArrowUp: () => boxes.find(({ node }) => node === calls.parent[cursor.node]),
      ArrowDown: () => boxes.find(({ node }) => node > 0 && calls.parent[node] === cursor.node),
      ArrowLeft: () => beside(-1),
      ArrowRight: () => beside(1),
    };
    const move = moves[/** @type {keyof typeof moves} */ (event.key)];
    if (!move) return;
    event.preventDefault();
    cursor = move() ?? cursor;
    const y = cursor.depth * FRAME_HEIGHT;
    element.scrollTop = Math.min(y, Math.max(element.scrollTop, y + 2 * FRAME_HEIGHT - element.clientHeight));
    go({ function: functionOf(cursor) }, true);
    canvas.draw();
  };
  return { element: make("div", "stack", flameLegend(scene, isMatch, boxes), element), refresh: canvas.draw };
}
