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

/** @param {import("./tally.js").Scene} scene @returns {import("./lists.js").Panel} */
export function summary(scene) {
  const { profile, tally } = scene;
  const { lost, unresolved, stacks } = profile.quality;
  const all = stacks.complete + stacks.recovered + stacks.cut;
  const cards = [
    card("Elapsed", showTime(profile.elapsed), `${counted(profile.threads.length, "thread")} sampled`),
    card(profile.events[tally.event].name, showWeight(tally.weight, tally.unit), counted(tally.samples, "sample")),
    card(
      "Stacks that reach their root",
      showShare(all - stacks.cut, all),
      `${stacks.recovered} recovered, ${stacks.cut} cut`,
      stacks.cut > all / 100,
    ),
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
  const source =
    profile.withSource === null
      ? "Source text was left out of this page."
      : `This page holds the source text of ${counted(profile.withSource, "sampled function")}.`;
  const facts = [...profile.facts, ["Source", source]];
  const element = make(
    "div",
    "sections",
    make("div", "cards", ...cards),
    profile.advice.length > 0 && make("h3", "", "Worth knowing"),
    ...remarks(profile),
    ...top("Hotspots", "hotspot", hotspotList, 8),
    ...(tally.events[profile.waitEvent ?? -1] ? top("Waits", "waits", waitList) : []),
    ...top("Modules", "module", moduleList),
    ...top("Processes", "process", processList),
    make("h3", "", "Recording"),
    make("dl", "facts", ...facts.flatMap(([label, text]) => [make("dt", "", label), make("dd", "", text)])),
  );
  return { element };
}
