// The spans that the program marked, and which of them the filters keep.

/**
 * Texts are positions in `texts`, and fields a key and a value in turn. Each span comes right before those inside it.
 * @typedef {[depth: number, thread: number, start: number, elapsed: number, isFinished: boolean, onCpu: number | null,
 *   name: number | null, request: number | null, failure: number | null, fields: number[]]} PackedSpan
 * @typedef {{ rows: PackedSpan[], texts: string[], leftOut: number }} PackedSpans
 * @typedef {ReturnType<typeof unpackSpans>[number]} Span
 */

/** @param {PackedSpans} packed */
export function unpackSpans({ rows, texts }) {
  const text = (/** @type {number | null} */ id) => (id === null ? null : texts[id]);
  const spans = rows.map(
    ([depth, thread, start, elapsed, isFinished, onCpu, name, request, failure, fields], index) => ({
      ...{ index, depth, thread, start, elapsed, isFinished, onCpu },
      ...{ name: text(name), request: text(request), failure: text(failure), label: text(name ?? request) ?? "" },
      fields: fields.map((id, at) => (at % 2 ? "=" : at ? ", " : "") + texts[id]).join(""),
      /** The position after the last span inside it. */
      end: index + 1,
    }),
  );
  for (let at = spans.length - 1; at >= 0; at--) {
    while (spans[spans[at].end]?.depth > spans[at].depth) spans[at].end = spans[spans[at].end].end;
  }
  return spans;
}

/**
 * By a sample's span, which is a position plus one. Null keeps all.
 * @param {Span[]} spans
 * @param {import("./state.js").State} state
 */
export function keptSpans(spans, { request, span }) {
  if (request === null && span === null) return null;
  const inside = (/** @type {"request" | "name"} */ field, /** @type {string | null} */ wanted) => {
    const isInside = new Uint8Array(spans.length + 1).fill(Number(wanted === null));
    for (let at = 0; wanted !== null && at < spans.length; at++) {
      if (spans[at][field] === wanted && !isInside[at + 1]) isInside.fill(1, at + 1, spans[at].end + 1);
    }
    return isInside;
  };
  const inSpan = inside("name", span);
  return inside("request", request).map((isInside, at) => isInside & inSpan[at]);
}
