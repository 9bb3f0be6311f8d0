// A canvas for pictures too tall to draw whole: it stays in view, and is redrawn as its box scrolls.

import { hideTip, make } from "./dom.js";

/** @typedef {{ pen: CanvasRenderingContext2D, width: number, top: number, height: number, colour: (name: string) => string }} Sheet */

/** Looks up the style sheet's colours, as the present theme resolves them. */
function palette() {
  /** @type {Record<string, string>} */
  const known = {};
  return (/** @type {string} */ name) => {
    if (known[name]) return known[name];
    const probe = document.body.appendChild(make("span"));
    probe.style.color = `var(--${name})`;
    known[name] = getComputedStyle(probe).color;
    probe.remove();
    return known[name];
  };
}

/** @param {string} label @param {(sheet: Sheet) => void} paint draws in the picture's own coordinates */
export function scrollingCanvas(label, paint) {
  const canvas = make("canvas");
  const picture = make("div", "", canvas);
  const element = make("div", { className: "scroller", tabIndex: 0, role: "application", ariaLabel: label }, picture);
  const draw = () => {
    const [width, height, top] = [element.clientWidth, element.clientHeight, element.scrollTop];
    if (width === 0) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, -top * devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    paint({ pen, width, top, height, colour: palette() });
  };
  element.addEventListener("scroll", draw);
  element.addEventListener("pointerleave", hideTip);
  new ResizeObserver(draw).observe(element);
  return {
    element,
    draw,
    setHeight: (/** @type {number} */ height) => (picture.style.height = `${height}px`),
    /** Where the pointer is in the picture. @param {MouseEvent} event */
    locate(event) {
      const box = element.getBoundingClientRect();
      return { x: event.clientX - box.left, y: event.clientY - box.top + element.scrollTop };
    },
  };
}

/** Writes as much of a text as fits. @param {CanvasRenderingContext2D} pen @param {string} text @param {number[]} place x, y and width */
export function writeFitting(pen, text, [x, y, width]) {
  if (width < 24) return;
  let shown = text.slice(0, width / 3);
  for (let needed; (needed = pen.measureText(shown).width) > width && shown.length > 2;) {
    shown = `${shown.slice(0, Math.max(1, Math.floor((shown.length * width) / needed) - 2))}…`;
  }
  pen.fillText(shown, x, y);
}
