// One function's source beside its assembly. Clicking a line marks its instructions, and the other way round.

import { emptyState, make, tinted } from "./dom.js";
import { showPercent, showWeight } from "./format.js";
import { annotate } from "./lines.js";
import { subjectRow } from "./rows.js";

/** @param {string} text */
function headingRow(text) {
  return make("tr", "heading", make("td", { colSpan: 4, title: text }, text));
}

/** @param {number} own @param {number} whole @param {number} line @param {[string, string][]} cells their classes and texts */
function codeRow(own, whole, line, cells) {
  const heat = make("td", "number", own > 0 ? showPercent(own, whole) : "");
  heat.style.setProperty("--heat", String(own > 0 ? Math.sqrt(own / whole) : 0));
  const row = make(
    "tr",
    { tabIndex: own > 0 ? 0 : -1 },
    heat,
    ...cells.map(([style, text]) => make("td", style, text)),
  );
  Object.assign(row.dataset, { line, own });
  return row;
}

/** @param {string} label @param {[string, string][]} headings their classes and texts @param {HTMLTableRowElement[]} rows */
function codePane(label, headings, rows) {
  const [head, body] = [make("tr", "", ...headings.map(([style, text]) => make("th", style, text))), make("tbody")];
  for (const row of rows) body.append(row);
  const cost = (/** @type {HTMLElement} */ row) => Number(row.dataset.own ?? 0);
  const hottest = rows.reduce((best, row) => (cost(row) > cost(best) ? row : best));
  requestAnimationFrame(() => hottest.scrollIntoView({ block: "center" }));
  return make("div", "", make("table", { ariaLabel: label }, make("thead", "", head), body));
}

/** @param {import("./tally.js").Scene} scene @param {ReturnType<typeof annotate>} annotation @param {number} whole with callees */
function sourcePane({ profile }, { lines, own }, whole) {
  const rows = lines.flatMap(({ file, line, text, ...cost }, at) => {
    const last = lines[at - 1];
    const row = codeRow(cost.own, own, line, [
      ["number", cost.total > 0 ? showPercent(cost.total, whole) : ""],
      ["number faint", line > 0 ? String(line) : ""],
      ["", text ?? (line > 0 ? "" : "(code that the compiler gave no line)")],
    ]);
    if (last?.file !== file) return [headingRow(profile.files[file]), row];
    return last.line + 1 < line && text !== null ? [headingRow("⋯"), row] : [row];
  });
  return codePane(
    "Source",
    [
      ["number", "Self"],
      ["number", "Total"],
      ["number", "Line"],
      ["", "Source"],
    ],
    rows,
  );
}

/** @param {ReturnType<typeof annotate>} annotation */
function assemblyPane({ blocks, own }) {
  const rows = blocks.flatMap(({ address, loops, instructions }) => {
    const weight = instructions.reduce((sum, it) => sum + it.own, 0);
    const facts = [
      `block ${address.toString(16)}`,
      weight > 0 && showPercent(weight, own),
      loops > 0 && `loop depth ${loops}`,
    ];
    return [
      headingRow(facts.filter(Boolean).join(" · ")),
      ...instructions.map((it) =>
        codeRow(it.own, own, it.line, [
          ["address", it.address.toString(16)],
          ["", it.text],
          ["number faint", String(it.line || "")],
        ]),
      ),
    ];
  });
  return codePane(
    "Assembly",
    [
      ["number", "Self"],
      ["address", "Address"],
      ["", "Instruction"],
      ["number", "Line"],
    ],
    rows,
  );
}

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
export function sourceAndAssembly(scene) {
  const [{ profile, tally }, { key, total }] = [scene, subjectRow(scene)];
  const [{ name, origin, code }, annotation] = [profile.functions[key], annotate(scene, key)];
  const notes = [
    ...(code?.notes ?? []),
    ...(profile.withSource === null ? ["source text was left out with --no-source"] : []),
  ];
  if (annotation.lines.length + annotation.blocks.length === 0) {
    const reason = notes.join("; ") || "It has no line information, and no sample fell in its own instructions.";
    return { element: emptyState(`No code for ${name}`, reason) };
  }
  const panes = make(
    "div",
    "code",
    annotation.lines.length > 0 && sourcePane(scene, annotation, total),
    annotation.blocks.length > 0 && assemblyPane(annotation),
  );
  panes.addEventListener("focusin", ({ target }) => {
    const { line } = /** @type {HTMLElement} */ (target).dataset;
    for (const pane of panes.children) {
      const rows = [...pane.querySelectorAll("tr")].filter((row) =>
        row.classList.toggle("chosen", row === target || (Number(line) > 0 && row.dataset.line === line)),
      );
      const shown = rows.find((row) => row.tabIndex === 0) ?? rows[0];
      if (!pane.contains(/** @type {Node} */ (target))) shown?.scrollIntoView({ block: "center" });
    }
  });
  const costs = `${showWeight(annotation.own, tally.unit)} in its own code, ${showPercent(annotation.own, tally.weight)} of the profile; ${showPercent(total, tally.weight)} with callees`;
  const title = make("h2", "", tinted(origin, name), make("span", "faint", costs));
  return { element: make("div", "stack", title, ...notes.map((note) => make("p", "remark", `Note: ${note}`)), panes) };
}
