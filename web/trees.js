// The call tree as rows that open and close, top-down and bottom-up.

import { searcher, selectsFunction } from "./columns.js";
import { emptyState, make, tinted } from "./dom.js";
import { pathColumns } from "./lists.js";
import { calleeRows } from "./rows.js";
import { table } from "./table.js";
import { once } from "./tally.js";

/**
 * @typedef {import("./rows.js").Row & { children: () => Twig[] }} Twig
 * @typedef {Twig & { depth: number, path: string }} ShownTwig
 */

/** The paths that were opened or closed by hand, which outlast a change of filters. @type {Map<string, boolean>} */
const opened = new Map();

/**
 * @param {import("./tally.js").Scene} scene
 * @param {string} label
 * @param {Twig[]} roots
 * @param {(twig: Twig, depth: number) => boolean} startsOpen
 * @returns {import("./lists.js").Panel}
 */
function treeTable(scene, label, roots, startsOpen) {
  if (roots.length === 0)
    return { element: emptyState("No calls", `No function has “${scene.state.search}” in its name.`) };
  const isOpen = (/** @type {ShownTwig} */ twig) => opened.get(twig.path) ?? startsOpen(twig, twig.depth);
  const flatten = () => {
    /** @type {ShownTwig[]} */
    const rows = [];
    const below = (/** @type {Twig[]} */ twigs, /** @type {number} */ depth, /** @type {string} */ path) =>
      twigs.map((twig) => ({ ...twig, depth, path: `${path}/${twig.key}` })).reverse();
    for (let pending = below(roots, 0, label), twig; (twig = pending.pop());) {
      rows.push(twig);
      if (isOpen(twig)) pending = pending.concat(below(twig.children(), twig.depth + 1, twig.path));
    }
    return rows;
  };
  let rows = flatten();
  /** Opening goes on through calls that have no alternative. @param {ShownTwig} twig @param {boolean} opens */
  const toggle = (twig, opens) => {
    opened.set(twig.path, opens);
    for (let [path, only] = [twig.path, twig.children()]; opens && only.length === 1; only = only[0].children()) {
      opened.set((path += `/${only[0].key}`), true);
    }
    const at = rows.indexOf(twig);
    view.replace((rows = flatten()), at);
    return at;
  };

  const { functions } = scene.profile;
  /** @type {import("./table.js").Column<ShownTwig>[]} */
  const columns = pathColumns(scene).slice(0, -1);
  columns[3].show = (twig) => {
    const onclick = (/** @type {Event} */ event) => (event.stopPropagation(), toggle(twig, !isOpen(twig)));
    const handle = make(
      "span",
      { className: "twig", onclick },
      twig.children().length === 0 ? "" : isOpen(twig) ? "▾" : "▸",
    );
    // Very deep calls start from the left again, to keep their names in view.
    handle.style.setProperty("--depth", String(twig.depth % 36));
    const wraps = twig.depth >= 36 && make("span", "faint", `+${twig.depth - (twig.depth % 36)} `);
    const { origin, short, name } = functions[twig.key];
    return make("span", "", wraps, handle, tinted(origin, short ?? name));
  };
  /** @param {ShownTwig} twig @param {string} key */
  const press = (twig, key) => {
    const [at, isLeaf] = [rows.indexOf(twig), twig.children().length === 0];
    if (key === "ArrowRight") return isLeaf ? at : isOpen(twig) ? at + 1 : toggle(twig, true);
    if (key !== "ArrowLeft") return undefined;
    if (isOpen(twig) && !isLeaf) return toggle(twig, false);
    return twig.depth === 0 ? at : rows.findLastIndex((row, index) => index < at && row.depth < twig.depth);
  };
  const view = table(label, rows, columns, { ...selectsFunction(scene), press });
  return view;
}

/** A search keeps the paths that lead to a match. @param {import("./tally.js").Scene} scene */
export function topDown(scene) {
  const [{ calls, functions }, { weight }] = [scene.profile, scene.tally];
  const isMatch = functions.map(({ name }) => name).map(searcher(scene));
  const leadsToMatch = new Uint8Array(calls.key.length);
  for (let node = calls.key.length - 1; scene.state.search && node > 0; node--) {
    if (leadsToMatch[node] || isMatch[calls.key[node]]) leadsToMatch[calls.parent[node]] = 1;
  }
  /** @param {number} above @param {boolean} isFound @returns {Twig[]} */
  const twigs = (above, isFound) =>
    calleeRows(scene, above)
      .filter(({ node, key }) => isFound || isMatch[key] || leadsToMatch[node])
      .map((row) => ({ ...row, children: once(() => twigs(row.node, isFound || isMatch[row.key])) }));
  const startsOpen = (/** @type {Twig} */ { key, total }) =>
    scene.state.search ? !isMatch[key] && total >= weight / 200 : total >= weight / 5;
  return treeTable(scene, "Top-down", twigs(0, false), startsOpen);
}

/** A search keeps the hotspots that match. @param {import("./tally.js").Scene} scene */
export function bottomUp(scene) {
  const [{ calls, functions }, endings] = [scene.profile, scene.tally.callEndings()];
  /** @param {number[]} pairs a sampled node and the caller that has been climbed to, in turn @param {boolean} isTop @returns {Twig[]} */
  const twigs = (pairs, isTop) => {
    /** @type {Map<number, { total: number, above: number[] }>} */
    const groups = new Map();
    for (let at = 0; at < pairs.length; at += 2) {
      const key = calls.key[pairs[at + 1]];
      if (key < 0) continue;
      if (!groups.has(key)) groups.set(key, { total: 0, above: [] });
      const group = /** @type {{ total: number, above: number[] }} */ (groups.get(key));
      group.total += endings[pairs[at]];
      group.above.push(pairs[at], calls.parent[pairs[at + 1]]);
    }
    const rows = Array.from(groups, ([key, { total, above }]) => ({
      key,
      total,
      own: isTop ? total : 0,
      children: once(() => twigs(above, false)),
    }));
    return rows.sort((a, b) => b.total - a.total);
  };
  const [sampled, matches] = [/** @type {number[]} */ ([]), searcher(scene)];
  for (let node = 1; node < endings.length; node++) if (endings[node] > 0) sampled.push(node, node);
  const roots = twigs(sampled, true).filter(({ key }) => matches(functions[key].name));
  return treeTable(scene, "Bottom-up", roots, (twig, depth) => depth === 0 && twig.key === roots[0].key);
}
