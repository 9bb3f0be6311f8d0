// Builds elements. Text only ever becomes a text node, so no name can turn into markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties or only the class
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = "", ...children) {
  const element = document.createElement(tag);
  if (properties) Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => child || []));
}

/** @param {string} id of an element of `page.html` */
export function part(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** A name after a mark in its colour. @param {string} tint @param {string} text */
export function tinted(tint, text) {
  return make("span", "", make("span", `dot ${tint}`), text);
}

/** @param {string} label @param {string} value @param {string} detail */
export function card(label, value, detail, isWarning = false) {
  return make("div", isWarning ? "card warning" : "card", label, make("strong", "", value), detail);
}

/** Says why a panel has nothing to show. @param {string} title @param {string} reason @param {Child} [remedy] */
export function emptyState(title, reason, remedy) {
  return make("div", "empty", make("h2", "", title), make("p", "", reason), remedy);
}

/** Shows lines next to the pointer, the first in bold. @param {MouseEvent} event @param {string[]} lines */
export function showTip(event, [title, ...lines]) {
  const tip = part("tip");
  fill(tip, make("strong", "", title), ...lines.map((line) => make("div", "faint", line)));
  Object.assign(tip.style, { left: "0", top: "0" });
  tip.hidden = false;
  const below = event.clientY + 18;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 8}px`;
}

export function hideTip() {
  part("tip").hidden = true;
}
