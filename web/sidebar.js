// The selected function at a glance, beside the panels that select one.

import { functionColumns, percentColumn } from "./columns.js";
import { card, fill, make, part, tinted } from "./dom.js";
import { showPercent, showPlace, showWeight } from "./format.js";
import { neighbourRows, subjectRow } from "./rows.js";
import { go, linkTo } from "./state.js";
import { table } from "./table.js";

/** @param {import("./tally.js").Scene} scene */
export function showSidebar(scene) {
  const [{ profile, tally }, { key, own, total }] = [scene, subjectRow(scene)];
  const { name, origin, module, file, line } = profile.functions[key];
  const { callers, callees } = neighbourRows(scene, key);
  const cost = (/** @type {string} */ label, /** @type {number} */ weight) =>
    card(label, showPercent(weight, tally.weight), showWeight(weight, tally.unit));
  const link = (/** @type {string} */ view, /** @type {string} */ text) =>
    make("a", { href: linkTo({ view, function: key }) }, text);
  const columns = [percentColumn("Total", "total", tally.weight), functionColumns(scene)[0]];
  const edges = (/** @type {string} */ title, /** @type {import("./rows.js").Row[]} */ rows) =>
    rows.length === 0
      ? []
      : [
          make("h3", "", title),
          table(title, rows.slice(0, 8), columns, { open: (row) => go({ function: row.key }) }).element,
        ];
  fill(
    part("sidebar"),
    scene.state.function === null && make("h3", "", "The hottest function, until you select one"),
    make("h2", "", tinted(origin, name)),
    make(
      "p",
      "remark",
      [profile.modules[module ?? -1]?.name, showPlace(profile.files[file ?? -1], line)].filter(Boolean).join(" · "),
    ),
    make("div", "cards", cost("Self", own), cost("Total", total)),
    make("p", "links", link("source", "Source and assembly"), link("callers", "All callers")),
    ...edges("Called from", callers),
    ...edges("Calls", callees),
  );
}
