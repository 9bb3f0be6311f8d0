// Uses the page as a person would, with the mouse and the keyboard.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, open, report, rowsOf, settle, sh } from "./scratch.js";

const HOSTILE = "</script><img src=x onerror=alert(1)><!--";
const browser = await launch();
after(() => browser.close());
sh(`build split.c; objcopy --strip-debug --redefine-sym 'half=${HOSTILE}' split '<img src=y>'
    record() { sampler record -q -e cpu-clock:u "$@"; }
    record -o hostile.data -- './<img src=y>' 200; sampler html -i hostile.data -o hostile.html
    record -- ./split 600; sampler html; sampler html --no-source -o bare.html; sampler html --pid 1 -o empty.html`);

const stateOf = async (page) => (await settle(page), Object.fromEntries(new URLSearchParams(page.url().split("#")[1])));
const selected = async (page) => (await settle(page), page.textContent("#sidebar h2"));
const rowWith = (page, text) => page.locator("#panel tbody tr", { hasText: text }).first();

test("clicks drill down from a process to a line and its instructions, and Back returns", async (t) => {
  const page = await open(browser, t, "report.html");
  assert.match(
    await page.textContent("#panel"),
    /Stacks that reach their root100%.*holds the source text of \d+ sampled/s,
  );
  await page.getByRole("link", { name: "Processes" }).click();
  await settle(page);
  await rowWith(page, "split").click();
  assert.equal((await rowsOf(page, "Modules"))[0].Module, "split");
  await rowWith(page, "split").click();
  assert.deepEqual(
    (await rowsOf(page, "Hotspots")).slice(0, 3).map((row) => row.Function),
    ["half", "third", "fifth"],
  );
  await rowWith(page, "third").dblclick({ position: { x: 100, y: 10 } });
  await rowWith(page, "void third").click();
  assert.ok((await page.locator("[aria-label=Assembly] .chosen", { hasText: "xor" }).count()) > 0);

  const shared = await open(browser, t, "report.html", page.url().split("#")[1]);
  await settle(shared);
  assert.equal(await shared.textContent("#panel"), await page.textContent("#panel"));
  await page.goBack();
  assert.equal(await selected(page), "third");
  await page.goBack();
  await page.goBack();
  assert.deepEqual(await stateOf(page), { view: "module", process: "0" });
});

test("tables sort and search", async (t) => {
  const page = await open(browser, t, "report.html", "view=hotspot");
  const names = async () =>
    (await rowsOf(page, "Hotspots")).map((row) => row.Function).filter((name) => /^(half|third|fifth)$/.test(name));
  await page.getByRole("button", { name: "Function" }).click();
  assert.deepEqual(await names(), ["fifth", "half", "third"]);
  await page.getByRole("button", { name: "Function" }).click();
  assert.deepEqual(await names(), ["third", "half", "fifth"]);
  await page.fill("#search", "THIRD");
  assert.deepEqual(await names(), ["third"]);
});

test("the flame graph zooms and searches", async (t) => {
  const page = await open(browser, t, "report.html", "view=flame");
  const box = await page.locator("#panel canvas").boundingBox();
  // Below all, _start, two frames of libc and main.
  const click = (share) => page.mouse.click(box.x + box.width * share, box.y + 5.5 * 19);
  await click(0.65);
  assert.equal(await selected(page), "third");
  await click(0.1);
  assert.equal(await selected(page), "third");
  await page.getByRole("button", { name: "Reset zoom" }).click();
  await settle(page);
  await click(0.1);
  assert.equal(await selected(page), "half");
  await page.fill("#search", "fifth");
  await settle(page);
  assert.ok(Math.abs(parseFloat(await page.textContent("#panel .legend span")) - 20) < 5);
});

test("the keyboard alone reaches a function's source, a range and the tree", async (t) => {
  const page = await open(browser, t, "report.html");
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key).then(() => settle(page));
  };
  await press("]", "]", "]", "]", "j", "ArrowDown");
  assert.equal(await selected(page), "third");
  await press("Enter");
  assert.match(await page.textContent("#panel h2"), /^third/);
  await press("r", "ArrowRight", "Shift+ArrowRight", "ArrowRight");
  const { from, to } = await stateOf(page);
  assert.ok(from > 0 && to === String(3 * from), `${from} ${to}`);
  await press("Escape", "[", "[", "[", "[", "j");
  const count = (await rowsOf(page, "Top-down")).length;
  await press("ArrowLeft");
  assert.ok((await rowsOf(page, "Top-down")).length < count - 4);
  await press("ArrowRight");
  assert.equal((await rowsOf(page, "Top-down")).length, count);
});

test("the theme follows the system, and can be switched", async (t) => {
  const page = await open(browser, t, "report.html", "", { colorScheme: "dark" });
  const brightness = () => page.evaluate(() => parseInt(getComputedStyle(document.body).backgroundColor.slice(4)));
  assert.ok((await brightness()) < 50);
  await page.click("#theme");
  assert.ok((await brightness()) > 200);
});

test("an empty result says why, and a nonsensical link still opens", async (t) => {
  const page = await open(browser, t, "report.html", "view=hotspot&function=999999&zoom=-1&event=x");
  await page.fill("input[name=from]", "1 min");
  await page.keyboard.press("Enter");
  await page.locator(".empty", { hasText: "No samples pass these filters" }).getByRole("button").click();
  assert.equal((await rowsOf(page, "Hotspots"))[0].Function, "half");
  assert.match(
    await (await open(browser, t, "empty.html")).textContent(".empty"),
    /no samples at all.*--pid 1 matches nothing/,
  );
});

test("--no-source leaves the text out, and says so", async (t) => {
  const text = await (await open(browser, t, "bare.html", "view=source")).textContent("#panel");
  assert.ok(text.includes("--no-source") && text.includes("xor") && !text.includes("BURN"), text);
});

test("hostile names are text in every view", async (t) => {
  const page = await open(browser, t, "hostile.html");
  for (const tab of await page.locator("#tabs a").all()) {
    await tab.click();
    await page.mouse.move(300, 400);
    await settle(page);
    const text = await page.innerText("#work");
    assert.ok(text.includes(HOSTILE) || text.includes("<img src=y>"), await tab.textContent());
    assert.equal(await page.locator("img").count(), 0);
  }
});

test("a stall is marked on the timeline, and says what it was", async (t) => {
  sh(`build rare_stall.c; sampler record -q --wall -e cpu-clock -o stall.data -- ./rare_stall 3
      sampler html -i stall.data -o stall.html`);
  const { max_start } = report("-i stall.data --sort max").rows.find((row) => row.function === "lookup");
  const page = await open(browser, t, "stall.html");
  const box = await page.locator("#timeline canvas").boundingBox();
  const x = box.x + 190 + ((box.width - 206) * (max_start + 70e6)) / report("-i stall.data").elapsed;
  await page.mouse.move(x, box.y + 36);
  await page.getByText(/^stalled for 1\d\d ms at .* in lookup \[wait: lock table_lock\]/).waitFor();
  await page.getByText("stall", { exact: true }).waitFor();
});
