// Opens the profile, and redraws whatever a change of state affects.

import { emptyState, fill, hideTip, make, part } from "./dom.js";
import { clearButton, filterBar, isFiltered } from "./filters.js";
import { flameGraph } from "./flame.js";
import { counted, showPercent, showWeight } from "./format.js";
import { focusPanel, listenForKeys } from "./keys.js";
import {
  callList,
  callersAndCallees,
  criticalPath,
  hotspotList,
  moduleList,
  processList,
  threadList,
  waitList,
} from "./lists.js";
import { unpack } from "./profile.js";
import { requestPanel } from "./requests.js";
import { showSidebar } from "./sidebar.js";
import { sourceAndAssembly } from "./source.js";
import { UNFILTERED, go, linkTo, readState } from "./state.js";
import { remarks, summary } from "./summary.js";
import { sumOf, tallySamples } from "./tally.js";
import { timeline } from "./timeline.js";
import { bottomUp, topDown } from "./trees.js";

/**
 * @typedef {object} View
 * @property {string} id
 * @property {string} title
 * @property {(scene: import("./tally.js").Scene) => import("./lists.js").Panel} build
 * @property {boolean} [selects] it selects functions, and has the sidebar
 * @property {boolean} [searches]
 * @property {(profile: import("./profile.js").Profile) => boolean} [needs] it has data of its own, which not every profile has
 */

/** @type {View[]} */
const VIEWS = [
  { id: "summary", title: "Summary", build: summary },
  { id: "process", title: "Processes", build: processList, searches: true },
  { id: "thread", title: "Threads", build: threadList, searches: true },
  { id: "module", title: "Modules", build: moduleList, searches: true },
  { id: "hotspot", title: "Hotspots", build: hotspotList, selects: true, searches: true },
  { id: "flame", title: "Flame graph", build: flameGraph, selects: true, searches: true },
  { id: "top-down", title: "Top-down", build: topDown, selects: true, searches: true },
  { id: "bottom-up", title: "Bottom-up", build: bottomUp, selects: true, searches: true },
  { id: "critical-path", title: "Critical path", build: criticalPath, selects: true },
  { id: "callers", title: "Callers", build: callersAndCallees },
  { id: "source", title: "Source", build: sourceAndAssembly },
  { id: "waits", title: "Waits", build: waitList, searches: true, needs: ({ waitEvent }) => waitEvent !== null },
  { id: "calls", title: "Calls", build: callList, searches: true, needs: ({ edges }) => edges !== null },
  {
    id: "requests",
    title: "Requests",
    build: requestPanel,
    searches: true,
    needs: ({ spans }) => spans.some(({ request }) => request !== null),
  },
];

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
function nothingKept({ profile, state, tally }) {
  const { name } = profile.events[tally.event];
  if (isFiltered(state)) {
    return {
      element: emptyState("No samples pass these filters", `Together they keep no sample of ${name}.`, clearButton()),
    };
  }
  const reason = profile.sampleCount > 0 ? "Choose another event above." : "This page holds no samples at all.";
  return { element: emptyState(`No samples of ${name}`, reason, make("div", "", ...remarks(profile))) };
}

/** @param {import("./tally.js").Scene} scene @param {number | undefined} whole the event's weight without filters */
function describeKept({ profile, state, tally }, whole) {
  const waits = state.view === "waits" && tally.events[profile.waitEvent ?? -1];
  if (waits) return `${showWeight(sumOf(waits.cpus.weights), "nanoseconds")} of waiting`;
  const share = isFiltered(state) && whole ? `, ${showPercent(tally.weight, whole)} of the profile` : "";
  return `${counted(tally.samples, "sample")} of ${profile.events[tally.event].name}, ${showWeight(tally.weight, tally.unit)}${share}`;
}

/** @param {import("./profile.js").Profile} profile */
function start(profile) {
  document.title = `${profile.target} · sampler`;
  part("target").textContent = part("target").title = profile.target;
  const views = VIEWS.filter(({ needs }) => needs?.(profile) ?? true);
  const tabs = views.map(({ title }) => make("a", "", title));
  fill(part("tabs"), ...tabs);
  const search = /** @type {HTMLInputElement} */ (part("search"));
  search.oninput = () => go({ search: search.value }, true);

  const plain = { ...readState(profile), ...UNFILTERED, event: null, idle: null };
  const everything = { profile, state: plain, tally: tallySamples(profile, plain) };
  const [showFilters, showTimeline] = [filterBar(everything), timeline(everything)];
  const filterKey = (/** @type {Record<string, unknown>} */ state) =>
    JSON.stringify(["event", "idle", ...Object.keys(UNFILTERED)].map((name) => state[name]));
  // One object throughout, so that a panel that outlasts a change of selection sees it.
  /** @type {import("./tally.js").Scene} */
  const scene = { ...everything };
  /** @type {import("./lists.js").Panel | undefined} */
  let panel;
  let panelKey = "";

  const render = () => {
    const state = readState(profile);
    if (filterKey(state) !== filterKey(scene.state)) {
      scene.tally = filterKey(state) === filterKey(plain) ? everything.tally : tallySamples(profile, state);
    }
    scene.state = state;
    const view = views.find(({ id }) => id === state.view) ?? views[0];
    tabs.forEach((tab, at) =>
      Object.assign(tab, { href: linkTo({ view: views[at].id }), ariaCurrent: views[at] === view ? "page" : null }),
    );
    if (search.value !== state.search) search.value = state.search;
    search.disabled = !view.searches;
    const whole = everything.tally.events[scene.tally.event]?.cpus.weights.reduce((sum, weight) => sum + weight);
    part("kept").textContent = describeKept(scene, whole);
    hideTip();
    showFilters(scene);

    const isEmpty = scene.tally.samples === 0 && !view.needs;
    part("sidebar").hidden = isEmpty || !view.selects;
    if (!part("sidebar").hidden) showSidebar(scene);
    const key = JSON.stringify({ ...state, function: view.selects ? null : state.function, left: null, right: null });
    if (key === panelKey) panel?.refresh?.();
    else {
      const hadFocus = part("panel").contains(document.activeElement);
      [panel, panelKey] = [(isEmpty ? nothingKept : view.build)(scene), key];
      fill(part("panel"), panel.element);
      part("panel").scrollTop = 0;
      if (hadFocus) focusPanel();
    }
    showTimeline(scene);
  };

  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  part("theme").onclick = () => {
    const { dataset } = document.documentElement;
    dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
    render();
  };
  prefersDark.onchange = window.onhashchange = render;
  listenForKeys(() => scene.state);
  render();
}

try {
  start(await unpack(part("profile").textContent ?? ""));
} catch (error) {
  const reason = `The file may be cut short, or the browser too old. Run “sampler html” again, or try a newer browser. (${error})`;
  fill(part("panel"), emptyState("This page can't be opened", reason));
}
