// The page's numbers are those of `sampler report`, under the same filters.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { json, launch, open, report, rowsOf, settle, sh } from "./scratch.js";

const browser = await launch();
after(() => browser.close());
sh(`build split.c; build family.c; build waits.c; build recursive.c
    sampler record -q --wall -e cpu-clock:u/name=cpu-clock/,page-faults:u/name=faults,period=1/ -- sh -c './family ./split; ./waits; ./recursive'
    sampler html`);

/** The page only builds its first rows, so each of those has to be in the report, and so does each costlier one. */
function expectSame(shown, reported, [ours, theirs], what) {
  const lines = (rows, fields) =>
    rows.filter((row) => row[fields[0]] > 0).map((row) => fields.map((field) => row[field] ?? "").join(" "));
  const least = shown.length >= 80 ? shown.at(-1)[ours[0]] : 0;
  const [found, wanted] = [
    lines(
      shown.filter((row) => row[ours[0]] > least),
      ours,
    ),
    lines(
      reported.filter((row) => row[theirs[0]] > least),
      theirs,
    ),
  ];
  assert.ok(wanted.length > 0, `${what} is empty`);
  assert.deepEqual(found.sort(), wanted.sort(), what);
}

const TABLES = [
  ["Processes", "process", ["Share", "PID", "Process"], ["weight", "pid", "process"]],
  [
    "Threads",
    "thread",
    ["Share", "TID", "running", "blocked", "preempted"],
    ["weight", "tid", "running", "blocked", "preempted"],
  ],
  ["Modules", "module", ["Self", "Total", "Module"], ["weight", "total_weight", "module"]],
  ["Hotspots", "hotspot", ["Self", "Total", "Function", "Module"], ["weight", "total_weight", "function", "module"]],
  ["Critical path", "critical-path", ["Total", "Self", "Function"], ["total_weight", "weight", "function"]],
];

async function expectEveryTable(page, flags) {
  for (const [label, view, ...fields] of TABLES) {
    await page.getByRole("link", { name: label, exact: true }).click();
    const { rows } = report(`--view ${view} ${flags}`);
    for (const row of rows) if ("detail" in row) row.function += row.detail ?? "";
    const shown = await rowsOf(page, label);
    // The page adds a process's arguments to its name.
    for (const row of shown) if (view === "process" && row.PID > 0) row.Process = row.Process.split(" ")[0];
    expectSame(shown, rows, fields, `${view} ${flags}`);
  }
}

async function choose(page, filter, start) {
  const options = await page.locator(`select[name=${filter}] option`).allTextContents();
  const label = options.find((text) => text.startsWith(start));
  assert.ok(label, `no ${filter} starts with ${start}: ${options}`);
  await page.selectOption(`select[name=${filter}]`, { label });
  return /\((\d+)\)$/.exec(label)?.[1];
}

test("every table, under each filter and under several at once", async (t) => {
  const page = await open(browser, t, "report.html");
  await expectEveryTable(page, "");
  for (const event of ["faults", "wait", "wall"]) {
    await choose(page, "event", event);
    await expectEveryTable(page, `--event ${event}`);
  }
  const [{ cpu }] = report("--view cpu --process waits --module libc.so.6 --event wall").rows;
  await choose(page, "cpu", String(cpu));
  await choose(page, "module", "libc.so.6");
  await choose(page, "process", "waits");
  await expectEveryTable(page, `--event wall --cpu ${cpu} --module libc.so.6 --process waits`);
  await page.getByRole("button", { name: "Clear filters" }).click();
  await expectEveryTable(page, `--event wall --tid ${await choose(page, "thread", "left")}`);
});

test("the summary's quality follows the filters", async (t) => {
  const page = await open(browser, t, "report.html");
  await choose(page, "event", "wall");
  await choose(page, "process", "waits");
  await settle(page);
  const { stacks, unresolved } = report("--event wall --process waits").quality;
  assert.match(await page.textContent("#panel .cards"), new RegExp(`%${stacks.cut} cut.*%${unresolved} without`));
});

test("a drag on the timeline is --time, and cuts the waits at its ends", async (t) => {
  const page = await open(browser, t, "report.html");
  await choose(page, "event", "wall");
  const box = await page.locator("#timeline canvas").boundingBox();
  await page.mouse.move(box.width * 0.8, box.y + 40);
  await page.mouse.down();
  await page.mouse.move(box.width * 0.3, box.y + 60, { steps: 5 });
  await page.mouse.up();
  await settle(page);
  const state = new URLSearchParams(page.url().split("#")[1]);
  const [from, to, { elapsed }] = [state.get("from") * 1000, state.get("to") * 1000, report("")];
  assert.ok(
    Math.abs((to - from) / elapsed - (box.width * 0.5) / (box.width - 206)) < 0.02,
    `${from} to ${to} of ${elapsed}`,
  );
  await expectEveryTable(page, `--event wall --time ${from}ns..${to}ns`);
  await page.getByRole("link", { name: "Waits", exact: true }).click();
  const fields = [
    ["Time", "Count", "Longest", "Kind", "Object", "Function"],
    ["weight", "count", "max", "kind", "object", "function"],
  ];
  const [shown, { rows }] = [await rowsOf(page, "Waits"), report(`--view waits --time ${from}ns..${to}ns`)];
  const blocked = rows.filter(({ kind }) => kind !== "preempted");
  expectSame(
    shown.filter(({ Kind }) => Kind !== "preempted"),
    blocked,
    fields,
    "waits",
  );
  assert.equal(shown.length, blocked.length + Number(blocked.length < rows.length));
});

test("callers, trees and lines count a recursive sample once", async (t) => {
  const page = await open(browser, t, "report.html", "view=hotspot");
  await choose(page, "process", "recursive");
  await page
    .locator("#panel tr", { hasText: "ping" })
    .first()
    .click({ position: { x: 100, y: 10 } });
  await page.getByRole("link", { name: "All callers" }).click();
  const edges = report("--process recursive --function ping").rows;
  for (const [label, role] of [
    ["Callers", "caller"],
    ["Function", "self"],
    ["Callees", "callee"],
  ]) {
    const fields = [
      ["Total", "Function"],
      ["total_weight", "function"],
    ];
    expectSame(
      await rowsOf(page, label),
      edges.filter((row) => row.role === role),
      fields,
      label,
    );
  }
  for (const [label, flags] of [
    ["Top-down", ""],
    ["Bottom-up", "--reverse"],
  ]) {
    await page.getByRole("link", { name: label }).click();
    const known = new Set(
      report(`--process recursive --view tree ${flags}`).rows.map((row) =>
        [row.function, row.total_weight, row.weight].join(),
      ),
    );
    const rows = await rowsOf(page, label);
    assert.ok(rows.length > 2 && rows.every((row) => known.has([row.Function, row.Total, row.Self].join())), label);
  }

  await page.getByRole("link", { name: "Source", exact: true }).click();
  await settle(page);
  const annotation = json("sampler annotate ping --process recursive --format json");
  assert.ok(annotation.lines.length > 0 && annotation.blocks.length > 0);
  const sampled = (label) =>
    page
      .locator(`[aria-label=${label}] tr[data-own]`)
      .evaluateAll((rows) =>
        rows.map((row) => [Number(row.dataset.own), ...[...row.cells].map((cell) => cell.textContent)]),
      );
  const percent = (value) => (value > 0 ? `${value.toFixed(1)}%` : "");
  assert.deepEqual(
    await sampled("Source"),
    annotation.lines.map((line) => [
      line.weight,
      percent(line.percent),
      percent(line.total_percent),
      String(line.line),
      line.text,
    ]),
  );
  assert.deepEqual(
    (await sampled("Assembly")).map(([own, , address, text]) => [own, `0x${address}`, text]),
    annotation.blocks.flatMap((block) => block.instructions).map((it) => [it.weight, it.address, it.text]),
  );
});

test("a link opens a request, which then filters every table", async (t) => {
  sh(
    "build marked.c; sampler record -q -e cpu-clock --wall -o marked.data -- ./marked; sampler html -i marked.data -o marked.html",
  );
  const page = await open(browser, t, "marked.html", "request=r7");
  const steps = report("-i marked.data --view requests --request r7").rows;
  expectSame(
    await rowsOf(page, "Steps"),
    steps,
    [
      ["Elapsed", "On CPU", "Step"],
      ["elapsed", "on_cpu", "span"],
    ],
    "steps",
  );
  assert.match(await page.textContent("#panel"), /failed: timeout.*table=users/);
  await choose(page, "event", "wall");
  await expectEveryTable(page, "-i marked.data --event wall --request r7");
  await choose(page, "span", "query");
  await expectEveryTable(page, "-i marked.data --event wall --request r7 --span query");
  await page.getByRole("button", { name: "Clear filters" }).click();
  await page.getByRole("link", { name: "Requests" }).click();
  expectSame(
    await rowsOf(page, "Requests"),
    report("-i marked.data --view requests").rows,
    [
      ["Elapsed", "Request"],
      ["elapsed", "request"],
    ],
    "list",
  );

  const [box, { elapsed }, [slowest]] = [
    await page.locator("#timeline canvas").boundingBox(),
    report("-i marked.data"),
    report("-i marked.data --view requests").rows,
  ];
  await page.mouse.click(190 + ((box.width - 206) * (slowest.start + slowest.elapsed / 2)) / elapsed, box.y + 57);
  assert.equal((await rowsOf(page, "Steps"))[0].Step, "r7");
});

test("calls are counted as in the report, and vanish under a filter of time", async (t) => {
  sh("sampler record -q -e cpu-clock --calls -o calls.data -- ./recursive; sampler html -i calls.data -o calls.html");
  const page = await open(browser, t, "calls.html", "view=calls");
  expectSame(
    await rowsOf(page, "Calls"),
    report("-i calls.data --view calls").rows,
    [
      ["Calls", "Self", "Function"],
      ["calls", "weight", "function"],
    ],
    "calls",
  );
  await page
    .locator("#panel tr", { hasText: "ping" })
    .first()
    .click({ position: { x: 20, y: 10 } });
  const callers = report("-i calls.data --function ping").rows.filter((row) => row.role === "caller");
  expectSame(
    await rowsOf(page, "Callers"),
    callers,
    [
      ["Calls", "Function"],
      ["calls", "function"],
    ],
    "callers",
  );
  await page.fill("input[name=from]", "1ms");
  await page.keyboard.press("Enter");
  const [caller] = await rowsOf(page, "Callers");
  assert.ok(caller.Function && !("Calls" in caller), JSON.stringify(caller));
});

test("what has no samples is a row, until a filter asks where or when", async (t) => {
  sh(`build brief.c; sampler record -q --wall -e cpu-clock -F 500 -o brief.data -- ./brief threads 1000 600
      sampler html -i brief.data -o brief.html`);
  const page = await open(browser, t, "brief.html");
  assert.equal(report("--view hotspot -i brief.data").rows[0].function, "[not sampled]");
  await expectEveryTable(page, "-i brief.data");
  await choose(page, "process", "brief");
  await expectEveryTable(page, "-i brief.data --process brief");
});
