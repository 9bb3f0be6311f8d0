// The list of requests, and the tree of the one that is chosen.

import { weightColumn } from "./columns.js";
import { emptyState, make } from "./dom.js";
import { counted, showTime } from "./format.js";
import { hotspotList, listing } from "./lists.js";
import { go, linkTo } from "./state.js";
import { table } from "./table.js";
import { keepsThread } from "./tally.js";

/** @import { Span } from "./spans.js" */
/** @import { Column } from "./table.js" */

/** @param {Span[]} spans @param {boolean} isTree whether only a span's own failure counts @returns {Column<Span>[]} */
function outcomeColumns(spans, isTree) {
  const outcome = (/** @type {Span} */ span) => {
    const failures = spans
      .slice(span.index, isTree ? span.index + 1 : span.end)
      .filter(({ failure }) => failure !== null);
    const failed = failures.findLast((inner) => inner.index < failures[0].end);
    if (!failed) return span.isFinished ? "" : "unfinished";
    return `failed${failed === span ? "" : ` in ${failed.label}`}: ${failed.failure}`;
  };
  return [
    { name: "Outcome", style: "aside", value: outcome, show: (span) => make("span", "failed", outcome(span)) },
    { name: "Fields", style: "aside", value: ({ fields }) => fields },
  ];
}

/** @param {import("./tally.js").Scene} scene @param {Span} request */
function requestTree({ profile: { spans } }, request) {
  const bar = (/** @type {Span} */ { start, elapsed, failure }) => {
    const element = make("span", failure === null ? "step" : "step failed");
    element.style.marginLeft = `${(100 * (start - request.start)) / request.elapsed}%`;
    element.style.width = `${(100 * elapsed) / request.elapsed}%`;
    return element;
  };
  const indented = (/** @type {Span} */ { depth, label }) => {
    const indent = make("span", "twig");
    indent.style.setProperty("--depth", String(Math.min(30, depth - request.depth) - 1.6));
    return make("span", "", indent, label);
  };
  /** @type {Column<Span>[]} */
  const columns = [
    weightColumn("Elapsed", ({ elapsed }) => elapsed, "nanoseconds"),
    weightColumn("On CPU", ({ onCpu }) => onCpu ?? 0, "nanoseconds"),
    { name: "Step", style: "name", value: ({ label }) => label, show: indented },
    {
      name: "When",
      style: "name",
      value: ({ start }) => `${showTime(start - request.start)} after the start`,
      show: bar,
    },
    ...outcomeColumns(spans, true),
  ];
  return table("Steps", spans.slice(request.index, request.end), columns, {
    open: ({ name }) => go({ view: "hotspot", span: name }),
  });
}

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
export function requestPanel(scene) {
  const { profile, state, tally } = scene;
  const requests = profile.spans.filter(({ request }) => request !== null).sort((a, b) => b.elapsed - a.elapsed);
  if (state.request === null) {
    const [from, to] = [(state.from ?? 0) * 1000, (state.to ?? Infinity) * 1000];
    const kept = requests.filter(
      ({ thread, start, elapsed }) => keepsThread(profile, state, thread) && start < to && from <= start + elapsed,
    );
    /** @type {Column<Span>[]} */
    const columns = [
      {
        ...weightColumn("Elapsed", (/** @type {Span} */ { elapsed }) => elapsed, "nanoseconds"),
        style: "gauge",
        whole: kept[0]?.elapsed,
      },
      weightColumn("On CPU", ({ onCpu }) => onCpu ?? 0, "nanoseconds"),
      weightColumn("Start", ({ start }) => start, "nanoseconds"),
      { name: "Request", style: "name", value: ({ request }) => request ?? "" },
      ...outcomeColumns(profile.spans, false),
    ];
    return listing(scene, undefined, "Requests", kept, columns, {
      open: ({ request }) => go({ view: "requests", request }),
    });
  }
  const all = make("a", { href: linkTo({ view: "requests", request: null }) }, "all requests");
  const chosen = requests.filter(({ request }) => request === state.request).slice(0, 20);
  if (chosen.length === 0) {
    const reason =
      profile.spansLeftOut > 0
        ? `This page leaves out ${counted(profile.spansLeftOut, "span")}; “sampler html --request” gets any.`
        : "";
    return {
      element: emptyState(`No request “${state.request}”`, reason || "The recording has none with this id.", all),
    };
  }
  const hotspots = [make("h3", "", "Its hotspots", make("a", { href: linkTo({ view: "flame" }) }, "flame graph"))];
  const element = make(
    "div",
    "sections",
    make("h3", "", "Request", make("span", "verbatim", state.request), all),
    ...chosen.map((request) => requestTree(scene, request).element),
    ...(tally.samples > 0 ? [...hotspots, hotspotList(scene, 8).element] : []),
  );
  return { element };
}
