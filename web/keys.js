// The keys that work anywhere on the page, and the list that explains all keys.

import { fill, make, part } from "./dom.js";
import { UNFILTERED, go } from "./state.js";

const KEY_HELP = [
  ["[  ]", "Previous and next view"],
  ["/", "Search"],
  ["j", "Go to the table or the graph"],
  ["↑ ↓ ← →", "Move; in a tree, close and open"],
  ["Enter", "Drill down, or zoom in"],
  ["r", "Go to the timeline: ← → move a range, and with Shift resize it"],
  ["Esc", "Clear the search, then the zoom, then the filters"],
  ["t", "Switch between light and dark"],
  ["?", "Show this list"],
];

export function focusPanel() {
  /** @type {HTMLElement | null} */ (part("panel").querySelector("[tabindex='0']"))?.focus({ preventScroll: true });
}

/** @param {() => import("./state.js").State} state */
export function listenForKeys(state) {
  fill(part("help"), ...KEY_HELP.flatMap(([key, text]) => [make("dt", "", key), make("dd", "", text)]));
  const turn = (/** @type {number} */ step) => {
    const tabs = [...part("tabs").querySelectorAll("a")];
    tabs.at((tabs.findIndex((tab) => tab.ariaCurrent === "page") + step) % tabs.length)?.click();
  };
  /** @type {Record<string, () => void>} */
  const actions = {
    "[": () => turn(-1),
    "]": () => turn(1),
    "/": () => part("search").focus(),
    j: focusPanel,
    r: () => /** @type {HTMLElement} */ (part("timeline").lastElementChild).focus(),
    t: () => part("theme").click(),
    "?": () => part("help").togglePopover(),
    Escape: () => go(state().search ? { search: "" } : state().zoom ? { zoom: null } : UNFILTERED),
  };
  document.onkeydown = (event) => {
    const isTyping = /** @type {Element} */ (event.target).matches("input, select");
    if (event.target === part("search") && ["Enter", "ArrowDown"].includes(event.key))
      return (event.preventDefault(), focusPanel());
    const closesHelp = event.key === "Escape" && part("help").matches(":popover-open");
    if (isTyping || closesHelp || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key))
      return;
    event.preventDefault();
    actions[event.key]();
  };
}
