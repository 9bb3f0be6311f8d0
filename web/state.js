// What is shown lives in the URL's fragment and nowhere else, so Back works and a link shows the same thing.

/**
 * Null is unset. Tasks, modules, events and functions are positions in the profile's tables.
 * @typedef {object} State
 * @property {string} view
 * @property {string} search
 * @property {string} sort a column's name, after a `-` if the order is turned round
 * @property {string | null} request its id
 * @property {string | null} span a name
 * @property {number | null} event
 * @property {number | null} process
 * @property {number | null} thread
 * @property {number | null} cpu
 * @property {number | null} module
 * @property {number | null} from in microseconds
 * @property {number | null} to
 * @property {number | null} idle 1 includes the waits of idle threads
 * @property {number | null} function the selected one
 * @property {number | null} zoom the flame graph's top node
 * @property {number | null} left what the timeline spans, in microseconds
 * @property {number | null} right
 */

/** Removes every filter. @type {Partial<State>} */
export const UNFILTERED = {
  process: null,
  thread: null,
  cpu: null,
  module: null,
  from: null,
  to: null,
  request: null,
  span: null,
};

/** Whatever makes no sense for this profile is unset. @param {import("./profile.js").Profile} profile @returns {State} */
export function readState(profile) {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = (/** @type {string} */ name, limit = Infinity) => {
    const text = fields.get(name) ?? "";
    return /^\d{1,15}$/.test(text) && Number(text) < limit ? Number(text) : null;
  };
  return {
    view: fields.get("view") ?? (fields.has("request") ? "requests" : ""),
    request: fields.get("request"),
    span: fields.get("span"),
    search: fields.get("search") ?? "",
    sort: fields.get("sort") ?? "",
    event: number("event", profile.events.length),
    process: number("process", profile.processes.length),
    thread: number("thread", profile.threads.length),
    cpu: number("cpu"),
    module: number("module", profile.modules.length),
    from: number("from"),
    to: number("to"),
    idle: number("idle", 2),
    function: number("function", profile.functions.length),
    zoom: number("zoom", profile.calls.key.length),
    left: number("left"),
    right: number("right"),
  };
}

/** The fragment of the present state with some changes. Order and search belong to one view. @param {Partial<State>} changes */
export function linkTo(changes) {
  const fields = new URLSearchParams(location.hash.slice(1));
  const implied = changes.view === undefined ? {} : { sort: "", search: "" };
  for (const [name, value] of Object.entries({ ...implied, ...changes })) {
    if (value === null || value === "") fields.delete(name);
    else fields.set(name, String(value));
  }
  return `#${fields}`;
}

/** @param {Partial<State>} changes @param {boolean} [isSlight] whether Back should skip this step */
export function go(changes, isSlight = false) {
  if (isSlight) location.replace(linkTo(changes));
  else location.hash = linkTo(changes);
}
