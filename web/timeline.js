// A track for each thread. Dragging over a range filters everything else.

import { scrollingCanvas, writeFitting } from "./canvas.js";
import { fill, hideTip, make, part, showTip, tinted } from "./dom.js";
import { showPercent, showTime, showWeight } from "./format.js";
import { LANE_HEIGHT, lanesOf, paintLanes, spanAt } from "./lanes.js";
import { plainRows } from "./rows.js";
import { keptSpans } from "./spans.js";
import { go } from "./state.js";
import { keepsThread } from "./tally.js";
import { runningEvent, samplesByThread, stacksWithSelection, trackMaker } from "./tracks.js";

const [STALL_WIDTH, STALL_HEIGHT] = [5, 6];
const [LABEL_WIDTH, RULER_HEIGHT, TRACK_HEIGHT, RIGHT_MARGIN] = [190, 22, 28, 16];

class Timeline {
  /** The range that is being dragged over, in pixels. @type {[number, number] | null} */
  drag = null;
  /** @type {Map<number, import("./tracks.js").Track>} */
  tracks = new Map();
  tracksKey = "";
  /** By stack: whether the selected function is on it. @type {Uint8Array | null} */
  marks = null;
  legend = make("div", "legend");
  canvas = scrollingCanvas("Timeline. Arrow keys move the range, and with Shift resize it.", (sheet) =>
    this.paint(sheet),
  );

  /** @param {import("./tally.js").Scene} everything */
  constructor(everything) {
    this.scene = everything;
    this.positions = samplesByThread(everything.profile);
    const busy = everything.tally.events[runningEvent(everything)]?.threads.weights;
    this.busiest = plainRows(everything, "threads")
      .map(({ key }) => key)
      .sort((a, b) => (busy?.[b] ?? 0) - (busy?.[a] ?? 0));
    this.lanes = lanesOf(everything.profile);
    this.busiest.push(...[...this.lanes.byThread.keys()].filter((thread) => !this.busiest.includes(thread)));
    this.threads = this.busiest;
    this.rowHeight = TRACK_HEIGHT + this.lanes.count * LANE_HEIGHT;
    const { element } = this.canvas;
    element.onpointerdown = (event) => this.press(event);
    element.onpointermove = (event) => this.move(event);
    element.onpointerup = (event) => this.release(event);
    element.onpointercancel = () => ((this.drag = null), this.canvas.draw());
    element.onkeydown = (event) => this.nudge(event);
    fill(part("timeline"), this.legend, element);
  }

  /** In nanoseconds. @returns {[number, number]} */
  get span() {
    const { left, right } = this.scene.state;
    return left !== null && right !== null && left < right
      ? [left * 1000, right * 1000]
      : [0, this.scene.profile.duration];
  }

  get columns() {
    return Math.max(1, this.canvas.element.clientWidth - LABEL_WIDTH - RIGHT_MARGIN);
  }

  /** @param {number} x */
  timeAt(x) {
    const [left, right] = this.span;
    return left + (right - left) * Math.max(0, Math.min(1, (x - LABEL_WIDTH) / this.columns));
  }

  /** @param {number} time */
  xOf(time) {
    const [left, right] = this.span;
    return LABEL_WIDTH + this.columns * Math.max(0, Math.min(1, (time - left) / (right - left)));
  }

  /** @param {import("./tally.js").Scene} scene */
  show(scene) {
    const { profile, state } = (this.scene = scene);
    this.threads = this.busiest.filter((thread) => keepsThread(profile, { ...state, thread: null }, thread));
    const hasRange = state.from !== null || state.to !== null;
    const [from, to] = [state.from ?? 0, state.to ?? Math.ceil(profile.duration / 1000)];
    const hasWaits = profile.waitEvent !== null;
    fill(
      this.legend,
      make(
        "span",
        "",
        hasRange ? `${showTime(Math.max(0, to - from) * 1000)} selected` : "Drag over a range to filter by time",
      ),
      hasRange && state.left !== from && make("button", { onclick: () => go({ left: from, right: to }) }, "Zoom in"),
      state.left !== null && make("button", { onclick: () => go({ left: null, right: null }) }, "Zoom out"),
      state.function !== null && tinted("marked", "selected function"),
      tinted("program", hasWaits ? "running" : profile.events[runningEvent(scene)].name),
      hasWaits && tinted("blocked", "blocked"),
      hasWaits && tinted("gap", "preempted"),
      profile.stalls.length > 0 && tinted("stall", "stall"),
    );
    part("timeline").hidden = this.busiest.length === 0;
    this.canvas.setHeight(RULER_HEIGHT + this.threads.length * this.rowHeight + 4);
    this.canvas.draw();
  }

  /** Makes the tracks that are missing. @param {number[]} threads */
  prepare(threads) {
    const { state, tally } = this.scene;
    const key = [tally.event, state.cpu, state.module, state.function, this.span, this.columns].join();
    if (key !== this.tracksKey) {
      this.tracks.clear();
      this.marks = stacksWithSelection(this.scene);
    }
    this.tracksKey = key;
    const missing = threads.filter((thread) => !this.tracks.has(thread));
    if (missing.length === 0) return;
    const trackOf = trackMaker(this.scene, this.span, this.columns, this.marks);
    for (const thread of missing) this.tracks.set(thread, trackOf(this.positions[thread]));
  }

  /**
   * Where each of a thread's stalls is marked. A mark is never too narrow to see.
   * @param {number} thread
   * @returns {[left: number, width: number, stall: { start: number, length: number, text: string }][]}
   */
  stallsOf(thread) {
    const [from, to] = this.span;
    return this.scene.profile.stalls
      .filter((it) => it.thread === thread && it.start < to && it.start + it.length > from)
      .map((stall) => {
        const [left, right] = [Math.max(from, stall.start), Math.min(to, stall.start + stall.length)];
        const width = Math.max(STALL_WIDTH, this.xOf(right) - this.xOf(left));
        return [this.xOf((left + right) / 2) - width / 2, width, stall];
      });
  }

  /** @param {import("./canvas.js").Sheet} sheet */
  paint(sheet) {
    const { pen, top, height, colour } = sheet;
    const { profile, state } = this.scene;
    const first = Math.floor(top / this.rowHeight);
    const shown = this.threads.slice(first, first + height / this.rowHeight + 2);
    const kept = keptSpans(profile.spans, state);
    this.prepare([this.busiest[0], ...shown]);
    const columnTime = (this.span[1] - this.span[0]) / this.columns;
    const isTime = profile.events[runningEvent(this.scene)].unit === "nanoseconds";
    const full = isTime
      ? columnTime
      : Math.max(1, ...[...this.tracks.values()].map(({ running }) => Math.max(...running)));

    shown.forEach((thread, index) => {
      const bottom = RULER_HEIGHT + (first + index) * this.rowHeight + TRACK_HEIGHT - 2;
      const [tall, track] = [TRACK_HEIGHT - 4, /** @type {import("./tracks.js").Track} */ (this.tracks.get(thread))];
      pen.globalAlpha = keepsThread(profile, state, thread) ? 1 : 0.35;
      pen.fillStyle = colour("raised");
      pen.fillRect(LABEL_WIDTH, bottom - tall, this.columns, tall);
      /** @type {[string, (at: number) => number][]} */
      const layers = [
        ["blocked", (at) => (track.blocked[at] + track.preempted[at]) / columnTime],
        ["gap", (at) => track.preempted[at] / columnTime],
        ["program", (at) => track.running[at] / full],
        ["accent", (at) => track.marked[at] / full],
      ];
      // Waiting hangs from the top, and running stands on the bottom.
      layers.forEach(([name, share], layer) => {
        pen.fillStyle = colour(name);
        pen.beginPath();
        for (let at = 0; at < track.running.length; at++) {
          const size = share(at) > 0 ? Math.max(1, Math.min(1, share(at)) * tall) : 0;
          if (size > 0) pen.rect(LABEL_WIDTH + at, bottom - (layer < 2 ? tall : size), 1, size);
        }
        pen.fill();
      });
      pen.fillStyle = colour("warning");
      for (const [left, width] of this.stallsOf(thread)) pen.fillRect(left, bottom - tall, width, STALL_HEIGHT);
      const { name, tid, process } = profile.threads[thread];
      const { pid, label } = profile.processes[process];
      pen.fillStyle = colour(state.thread === thread ? "accent" : "ink");
      writeFitting(pen, tid === pid && label.startsWith(name) ? label : name, [
        16,
        bottom - tall / 2,
        LABEL_WIDTH - 80,
      ]);
      pen.fillStyle = colour("faint");
      pen.fillText(String(tid), LABEL_WIDTH - 10 - pen.measureText(String(tid)).width, bottom - tall / 2);
      paintLanes(sheet, this.lanes.byThread.get(thread) ?? [], kept, bottom + 1, (time) => this.xOf(time));
    });
    pen.globalAlpha = 1;
    this.paintRuler(sheet);
    this.paintRange(sheet);
  }

  /** @param {import("./canvas.js").Sheet} sheet */
  paintRuler({ pen, width, top, colour }) {
    const [left, right] = this.span;
    const rough = ((right - left) * 90) / this.columns;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
    const [scale, unit] = right >= 1e9 ? [1e9, "s"] : [1e6, "ms"];
    pen.fillStyle = colour("paper");
    pen.fillRect(0, top, width, RULER_HEIGHT);
    pen.fillStyle = colour("faint");
    for (let tick = Math.ceil(left / step); tick * step < right; tick++) {
      const x = Math.round(this.xOf(tick * step));
      pen.fillRect(x, top + 6, 1, RULER_HEIGHT - 8);
      if (x < width - 60) pen.fillText(`${+((tick * step) / scale).toFixed(9)} ${unit}`, x + 5, top + 12);
    }
  }

  /** Veils what is outside the range. @param {import("./canvas.js").Sheet} sheet */
  paintRange({ pen, width, top, height, colour }) {
    const { from, to } = this.scene.state;
    if (!this.drag && from === null && to === null) return;
    const edges = this.drag?.map((x) => this.timeAt(x)) ?? [(from ?? 0) * 1000, (to ?? Infinity) * 1000];
    const [start, end] = edges.map((time) => Math.round(this.xOf(time))).sort((a, b) => a - b);
    Object.assign(pen, { fillStyle: colour("paper"), globalAlpha: 0.68 });
    pen.fillRect(LABEL_WIDTH, top, start - LABEL_WIDTH, height);
    pen.fillRect(end, top, width - end, height);
    Object.assign(pen, { fillStyle: colour("ink"), globalAlpha: 1 });
    for (const x of [start, end]) pen.fillRect(x, top, 1, height);
  }

  /** @param {PointerEvent} event @returns {number | undefined} */
  threadAt(event) {
    const { y } = this.canvas.locate(event);
    return y - this.canvas.element.scrollTop < RULER_HEIGHT
      ? undefined
      : this.threads[Math.floor((y - RULER_HEIGHT) / this.rowHeight)];
  }

  /** @param {PointerEvent} event */
  spanAt(event) {
    const { x, y } = this.canvas.locate(event);
    const lane = Math.floor((((y - RULER_HEIGHT) % this.rowHeight) - TRACK_HEIGHT + 1) / LANE_HEIGHT);
    const spans = this.lanes.byThread.get(this.threadAt(event) ?? -1) ?? [];
    return x < LABEL_WIDTH ? undefined : spanAt(spans, lane, this.timeAt(x - 1), this.timeAt(x + 1));
  }

  /** @param {PointerEvent} event */
  press(event) {
    const [{ x }, thread] = [this.canvas.locate(event), this.threadAt(event)];
    if (event.button !== 0 || x > this.canvas.element.clientWidth) return;
    if (x < LABEL_WIDTH - 4)
      return thread === undefined ? undefined : go({ thread: this.scene.state.thread === thread ? null : thread });
    this.drag = [x, x];
    this.canvas.element.setPointerCapture(event.pointerId);
  }

  /** @param {PointerEvent} event */
  move(event) {
    const [{ x }, thread, { profile }] = [this.canvas.locate(event), this.threadAt(event), this.scene];
    this.canvas.element.style.cursor = x < LABEL_WIDTH - 4 && !this.drag ? "pointer" : "";
    if (this.drag) {
      this.drag[1] = x;
      this.canvas.draw();
      return showTip(event, [showTime(Math.abs(this.timeAt(x) - this.timeAt(this.drag[0])))]);
    }
    if (thread === undefined) return hideTip();
    const span = this.spanAt(event);
    if (span)
      return showTip(event, [
        span.label,
        showTime(span.elapsed),
        span.fields,
        span.failure === null ? "" : `failed: ${span.failure}`,
      ]);
    const { name, tid, process } = profile.threads[thread];
    const lines = [`${name} (${tid})`, `in ${profile.processes[process].label} (${profile.processes[process].pid})`];
    const [, , stall] = this.stallsOf(thread).find(([left, width]) => x >= left - 1 && x <= left + width + 1) ?? [];
    if (stall) lines.push(`stalled for ${showTime(stall.length)} at ${showTime(stall.start)}, in ${stall.text}`);
    const [track, at] = [this.tracks.get(thread), Math.floor(x - LABEL_WIDTH)];
    if (track && at >= 0 && at < this.columns) {
      const [{ name, unit }, whole] = [
        profile.events[runningEvent(this.scene)],
        (this.span[1] - this.span[0]) / this.columns,
      ];
      const share = (/** @type {keyof typeof track} */ state) =>
        track[state][at] > 0 ? [`${showPercent(Math.min(whole, track[state][at]), whole)} ${state}`] : [];
      const running =
        unit === "count" ? [`${showWeight(Math.round(track.running[at]), unit)} ${name}`] : share("running");
      lines.push([`at ${showTime(this.timeAt(x))}`, ...running, ...share("blocked"), ...share("preempted")].join(", "));
    }
    showTip(event, lines);
  }

  /** A click without a drag opens the request that it is on, or else clears the range. @param {PointerEvent} event */
  release(event) {
    if (!this.drag) return;
    const [from, to] = this.drag.map((x) => Math.round(this.timeAt(x) / 1000)).sort((a, b) => a - b);
    const isClick = Math.abs(this.drag[0] - this.drag[1]) < 3 || from === to;
    this.drag = null;
    const inner = isClick ? this.spanAt(event)?.index : undefined;
    const around = this.scene.profile.spans.findLast(
      ({ index, end, request }) => request !== null && inner !== undefined && index <= inner && inner < end,
    );
    go(around ? { view: "requests", request: around.request } : isClick ? { from: null, to: null } : { from, to });
    if (isClick) this.canvas.draw();
  }

  /** @param {KeyboardEvent} event */
  nudge(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    const [left, right] = this.span.map((time) => Math.ceil(time / 1000));
    const [{ from, to }, step] = [this.scene.state, Math.ceil((right - left) / 20)];
    if (from === null || to === null) return go({ from: left, to: left + step });
    if (event.shiftKey) return go({ to: Math.max(from + step, Math.min(right, to + direction * step)) }, true);
    const shift = Math.max(left - from, Math.min(right - to, direction * step));
    go({ from: from + shift, to: to + shift }, true);
  }
}

/** Gives a function that shows a scene. @param {import("./tally.js").Scene} everything */
export function timeline(everything) {
  const instance = new Timeline(everything);
  return instance.show.bind(instance);
}
