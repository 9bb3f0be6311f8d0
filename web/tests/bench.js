// Times the page with a million samples of CPython. Set SAMPLER to a release build.

import { statSync } from "node:fs";
import { join } from "node:path";
import { folder, launch, open, report, sh } from "./scratch.js";

const median = (values) => values.sort((a, b) => a - b)[values.length >> 1].toFixed(0);
sh(
  `sampler record -q -e cpu-clock -F 20000 --max-samples 1M --kill -- sh -c 'for cpu in 1 2; do timeout 60 python3 "$F/interpreter.py" 1000 & done; wait'`,
);
const started = performance.now();
sh("sampler html");
const written = `written in ${(performance.now() - started).toFixed(0)} ms`;
console.log(
  `${report("").samples} samples: ${(statSync(join(folder, "report.html")).size / 1e6).toFixed(1)} MB, ${written}`,
);

const [browser, openings] = [await launch(), []];
let page;
for (let round = 0; round < 5; round++) {
  await page?.close();
  page = await open(browser, { after() {} }, "report.html");
  openings.push(await page.evaluate(() => performance.now()));
}
console.log(`opens in ${median(openings)} ms`);

/** From the change of state until the frame after it has been drawn. */
const answer = (fragment) =>
  page.evaluate(async (fragment) => {
    const start = performance.now();
    location.hash = fragment;
    await new Promise((done) =>
      addEventListener("hashchange", () => requestAnimationFrame(() => setTimeout(done)), { once: true }),
    );
    return performance.now() - start;
  }, fragment);

console.log("milliseconds to:  open a view, select a function, filter by time");
for (const view of [
  "summary",
  "module",
  "hotspot",
  "flame",
  "top-down",
  "bottom-up",
  "critical-path",
  "callers",
  "source",
]) {
  const times = [[], [], []];
  for (let round = 0; round < 5; round++) {
    await answer("view=process");
    const steps = ["", `&function=${20 + round}`, `&from=${round + 1}000000`];
    for (const [at, step] of steps.entries()) times[at].push(await answer(`view=${view}${step}`));
  }
  console.log(view.padEnd(14), ...times.map((values) => median(values).padStart(12)));
}
await browser.close();
