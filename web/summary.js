// The first panel: how far the profile can be trusted, and the top of the other panels.

import { card, make } from "./dom.js";
import { counted, showPercent, showTime, showWeight } from "./format.js";
import { hotspotList, moduleList, processList, waitList } from "./lists.js";
import { linkTo } from "./state.js";

/** Never rounds nearly all to all. @param {number} part @param {number} whole */
function showShare(part, whole) {
  return part === whole ? "100%" : showPercent(Math.min(part, whole * 0.999), whole);
}

/** @param {import("./profile.js").Profile} profile */
export function remarks({ advice }) {
  return advice.map(({ text, isWarning }) =>
    make("p", isWarning ? "remark warning" : "remark", `${isWarning ? "Warning" : "Note"}: ${text}`),
  );
}

/** How many of the kept samples have a cut stack, and how many no name. @param {import("./tally.js").Scene} scene */
function flaws({ profile: { calls, callOf, functions, items, leafItem }, tally }) {
  const isCut = new Uint8Array(calls.key.length);
  for (let root = 1; root < isCut.length; root = calls.end[root]) {
    if (functions[calls.key[root]].isCut) isCut.fill(1, root, calls.end[root]);
  }
  let [cut, unresolved] = [0, 0];
  tally.chosen.stacks.samples.forEach((count, stack) => {
    if (isCut[callOf[stack]]) cut += count;
    if (!items[leafItem[stack]][3]) unresolved += count;
  });
  return { cut, unresolved };
}

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
export function summary(scene) {
  const { profile, tally } = scene;
  const [{ lost }, { cut, unresolved }, all] = [profile.quality, flaws(scene), tally.samples];
  const threads = counted(tally.chosen.threads.samples.filter(Boolean).length, "thread");
  const busy = profile.busyCpus === null ? "" : `${profile.busyCpus.toFixed(2)} CPUs busy on average`;
  const cards = [
    card("Elapsed", showTime(profile.elapsed), busy),
    card(
      profile.events[tally.event].name,
      showWeight(tally.weight, tally.unit),
      `${counted(all, "sample")} in ${threads}`,
    ),
    card("Stacks that reach their root", showShare(all - cut, all), `${cut} cut`, cut > all / 100),
    card("Samples with names", showShare(all - unresolved, all), `${unresolved} without`, unresolved > all / 100),
    card(
      "Samples lost",
      showWeight(lost, "count"),
      lost > 0 ? "the recorder fell behind" : "the recorder kept up",
      lost > 0,
    ),
  ];
  /** @param {string} title @param {string} view @param {import("./lists.js").List} list */
  const top = (title, view, list, limit = 5) => [
    make("h3", "", title, make("a", { href: linkTo({ view }) }, "show all")),
    list(scene, limit).element,
  ];
  const hotspots = top("Hotspots", "hotspot", hotspotList, 8);
  const waits = tally.events[profile.waitEvent ?? -1] ? top("Waits", "waits", waitList) : [];
  const source =
    profile.withSource === null
      ? "Source text was left out of this page."
      : `This page holds the source text of ${counted(profile.withSource, "sampled function")}.`;
  const facts = [...profile.facts, ["Source", source]];
  const element = make(
    "div",
    "sections",
    make("div", "cards", ...cards),
    ...profile.findings.map(({ text, next }) => make("p", "finding", text, make("code", "", next))),
    profile.advice.length > 0 && make("h3", "", "Worth knowing"),
    ...remarks(profile),
    ...(profile.leadsWithWaits ? [...waits, ...hotspots] : [...hotspots, ...waits]),
    ...top("Modules", "module", moduleList),
    ...top("Processes", "process", processList),
    make("h3", "", "Recording"),
    make("dl", "facts", ...facts.flatMap(([label, text]) => [make("dt", "", label), make("dd", "", text)])),
  );
  return { element };
}
