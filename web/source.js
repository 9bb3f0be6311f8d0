// One function's source beside its assembly. Clicking a line marks its instructions, and the other way round.

import { emptyState, fill, make, tinted } from "./dom.js";
import { showPercent, showWeight } from "./format.js";
import { annotate } from "./lines.js";
import { subjectRow } from "./rows.js";

/**
 * A row of code, or without `cells` a heading. A cell is a class and a text.
 * @typedef {{ heading?: string, own: number, line: number, cells?: [string, string][] }} CodeRow
 */

/** The height is that of the style sheet. */
const [CODE_ROW_HEIGHT, CODE_ROWS_BUILT] = [20, 240];

/**
 * An interpreter's loop has tens of thousands of instructions, so only the rows near those in view are built.
 * @param {string} label
 * @param {[string, string][]} headings
 * @param {CodeRow[]} rows
 * @param {number} whole
 * @param {(line: number) => void} onChoice
 */
function codePane(label, headings, rows, whole, onChoice) {
  const [head, body] = [make("tr", "", ...headings.map(([style, text]) => make("th", style, text))), make("tbody")];
  const sheet = make("div", "", make("table", { ariaLabel: label }, make("thead", "", head), body));
  const element = make("div", { tabIndex: 0 }, sheet);
  sheet.style.height = `${(rows.length + 2) * CODE_ROW_HEIGHT}px`;
  let [first, chosen] = [-1, 0];
  const rowOf = (/** @type {CodeRow} */ { heading, own, line, cells }) => {
    if (!cells) return make("tr", "heading", make("td", { colSpan: 4, title: heading }, heading));
    const heat = make("td", "number", own > 0 ? showPercent(own, whole) : "");
    heat.style.setProperty("--heat", String(own > 0 ? Math.sqrt(own / whole) : 0));
    const properties = { className: line > 0 && line === chosen ? "chosen" : "", onclick: () => onChoice(line) };
    const row = make("tr", properties, heat, ...cells.map(([style, text]) => make("td", style, text)));
    row.dataset.own = String(own);
    return row;
  };
  const build = (isForced = false) => {
    const step = CODE_ROWS_BUILT / 4;
    const wanted = Math.max(0, Math.floor(element.scrollTop / CODE_ROW_HEIGHT / step) - 1) * step;
    if (wanted === first && !isForced) return;
    sheet.style.paddingTop = `${(first = wanted) * CODE_ROW_HEIGHT}px`;
    fill(body, ...rows.slice(first, first + CODE_ROWS_BUILT).map(rowOf));
  };
  const reveal = (/** @type {CodeRow[]} */ candidates) => {
    const hottest = candidates.reduce((best, row) => (row.own > best.own ? row : best), candidates[0]);
    if (hottest) element.scrollTop = rows.indexOf(hottest) * CODE_ROW_HEIGHT - element.clientHeight / 2;
  };
  element.onscroll = () => build();
  requestAnimationFrame(() => (reveal(rows), build()));
  return {
    element,
    choose(/** @type {number} */ line) {
      chosen = line;
      if (line > 0 && !element.matches(":hover")) reveal(rows.filter((row) => row.line === line));
      build(true);
    },
  };
}

/** @param {string} heading @returns {CodeRow} */
function headingRow(heading) {
  return { heading, own: 0, line: 0 };
}

/** @param {string[]} files @param {ReturnType<typeof annotate>} annotation @param {number} whole with callees */
function sourceRows(files, { lines }, whole) {
  return lines.flatMap(({ file, line, text, own, total }, at) => {
    /** @type {CodeRow["cells"]} */
    const cells = [
      ["number", total > 0 ? showPercent(total, whole) : ""],
      ["number faint", line > 0 ? String(line) : ""],
      ["", text ?? (line > 0 ? "" : "(code that the compiler gave no line)")],
    ];
    const [row, last] = [{ own, line, cells }, lines[at - 1]];
    if (last?.file !== file) return [headingRow(files[file]), row];
    return last.line + 1 < line && text !== null ? [headingRow("⋯"), row] : [row];
  });
}

/** @param {ReturnType<typeof annotate>} annotation */
function assemblyRows({ blocks, own: whole }) {
  return blocks.flatMap(({ address, loops, instructions }) => {
    const weight = instructions.reduce((sum, it) => sum + it.own, 0);
    const facts = [
      `block ${address.toString(16)}`,
      weight > 0 && showPercent(weight, whole),
      loops > 0 && `loop depth ${loops}`,
    ];
    /** @type {CodeRow[]} */
    const rows = instructions.map(({ own, line, address, text }) => ({
      own,
      line,
      cells: [
        ["address", address.toString(16)],
        ["", text],
        ["number faint", String(line || "")],
      ],
    }));
    return [headingRow(facts.filter(Boolean).join(" · ")), ...rows];
  });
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
  /** @type {[string, [string, string][], CodeRow[]][]} */
  const contents = [
    [
      "Source",
      [
        ["number", "Self"],
        ["number", "Total"],
        ["number", "Line"],
        ["", "Source"],
      ],
      sourceRows(profile.files, annotation, total),
    ],
    [
      "Assembly",
      [
        ["number", "Self"],
        ["address", "Address"],
        ["", "Instruction"],
        ["number", "Line"],
      ],
      assemblyRows(annotation),
    ],
  ];
  /** @type {ReturnType<typeof codePane>[]} */
  const panes = contents
    .filter(([, , rows]) => rows.length > 0)
    .map((content) => codePane(...content, annotation.own, (line) => panes.forEach((pane) => pane.choose(line))));
  const costs = `${showWeight(annotation.own, tally.unit)} in its own code, ${showPercent(annotation.own, tally.weight)} of the profile; ${showPercent(total, tally.weight)} with callees`;
  const title = make("h2", "", tinted(origin, name), make("span", "faint", costs));
  return {
    element: make(
      "div",
      "stack",
      title,
      ...notes.map((note) => make("p", "remark", `Note: ${note}`)),
      make("div", "code", ...panes.map(({ element }) => element)),
    ),
  };
}
