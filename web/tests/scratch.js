// What the tests share: a folder with the fixtures built in it, the sampler binary, and a browser.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const root = resolve(import.meta.dirname, "../..");
export const folder = mkdtempSync(join(tmpdir(), "sampler-page-"));
process.on("exit", () => rmSync(folder, { recursive: true }));

const PRELUDE = `
set -o pipefail; shopt -s inherit_errexit
sampler() { "$SAMPLER" "$@"; }
build() { source=$1; shift; cc -O2 -g -fno-optimize-sibling-calls -pthread -I"$F/../../include" "$F/$source" -o "\${source%.*}" "$@"; }
`;

export function sh(script) {
  const env = { SAMPLER: join(root, "target/debug/sampler"), ...process.env, F: join(root, "tests/fixtures") };
  env.PATH = `${join(root, "web/node_modules/.bin")}:${env.PATH}`;
  return execFileSync("bash", ["-ec", PRELUDE + script], {
    cwd: folder,
    env,
    stdio: "pipe",
    maxBuffer: 1 << 30,
  }).toString();
}

/** Reading a field that isn't there throws, where `undefined` would equal another `undefined`. */
function strict(object) {
  return new Proxy(object, {
    get(target, field) {
      const isProbe = typeof field === "symbol" || field === "toJSON";
      assert.ok(isProbe || field in target, `no field ${String(field)} among ${Object.keys(target)}`);
      return target[field];
    },
  });
}

export function json(script) {
  return JSON.parse(sh(script), (_, value) => (value?.constructor === Object ? strict(value) : value));
}

export function report(flags) {
  return json(`sampler report --format json ${flags}`);
}

export function launch() {
  const executablePath = process.env.CHROMIUM ?? sh("command -v chromium").trim();
  return chromium.launch({ executablePath, args: ["--disable-quic", "--disable-background-networking"] });
}

/** Opens a file for one test, which fails on any error in the page and on any request for something else. */
export async function open(browser, test, name, fragment = "", options = {}) {
  const page = await browser.newPage({ viewport: { width: 1700, height: 900 }, ...options });
  const [url, trouble] = [pathToFileURL(join(folder, name)).href, []];
  page.on("pageerror", (error) => trouble.push(error.stack));
  page.on("console", (message) => trouble.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || trouble.push(request.url()));
  test.after(async () => (await page.close(), assert.deepEqual(trouble, [])));
  await page.goto(`${url}#${fragment}`);
  await page.waitForSelector("#tabs a[href]");
  return page;
}

/** Waits until the page has followed its fragment. */
export function settle(page) {
  return page.evaluate(
    () => new Promise((done) => requestAnimationFrame(() => setTimeout(() => requestAnimationFrame(done)))),
  );
}

/** A table's rows by its headings, with the exact numbers that its cells have as tooltips. */
export async function rowsOf(page, label) {
  await settle(page);
  const rows = await page.locator(`#panel table[aria-label="${label}"]`).evaluate((table) => {
    const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
    const value = (cell) =>
      cell.matches(".number, .count, .gauge") ? Number(cell.title.replaceAll(",", "")) : cell.title;
    return [...table.tBodies[0].rows].map((row) =>
      Object.fromEntries([...row.cells].map((cell, at) => [headings[at], value(cell)])),
    );
  });
  return rows.map(strict);
}
