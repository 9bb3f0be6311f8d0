// Each export, as the tool that it is meant for reads it.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { folder, launch, report, sh } from "./scratch.js";

sh(`build chain.c; build split.c
    sampler record -q --wall -e cpu-clock:u/name=cpu-clock/,page-faults:u/name=faults,period=1/ -- sh -c './split 400; ./chain'`);
const hotspot = (name, flags = "") => report(`--view hotspot ${flags}`).rows.find((row) => row.function === name);

test("go tool pprof gets every event, lines, inlined frames and labels", () => {
  sh("sampler export --format pprof -o profile.pb.gz");
  const top = (flags) => sh(`go tool pprof -top -nodefraction=0 ${flags} profile.pb.gz`);
  assert.match(
    top("-unit=ns -lines"),
    new RegExp(`^ *${hotspot("core").weight}ns .* core .*chain.c:4 \\(inline\\)$`, "m"),
  );
  for (const event of ["faults", "wait", "wall"]) {
    const { weight } = report(`--event ${event} --process split`);
    assert.match(
      top(`-sample_index=${event} -unit=ns -tagfocus=process=split`),
      new RegExp(`accounting for ${weight}(ns)?,`),
    );
  }
  assert.match(top("-sample_index=cpu -unit=ns"), new RegExp(`of ${report("").weight}ns total`));
  assert.match(sh("go tool pprof -tags profile.pb.gz"), /thread: Total.*chain/s);
});

test("cycles reach pprof and the Firefox Profiler as CPU time", (t) => {
  // The stand-in's cycles last a nanosecond each.
  sh(`build fake_pmu.c -shared -fPIC; LD_PRELOAD=$PWD/fake_pmu sampler record -q -o cycles.data -- ./split 400
      sampler export -i cycles.data --format pprof -o cycles.pb.gz; sampler export -i cycles.data --format firefox -o cycles.json`);
  const { event, weight } = report("-i cycles.data");
  const top = sh("go tool pprof -top -sample_index=cpu -unit=ns cycles.pb.gz");
  assert.equal(event, "cycles");
  assert.ok(Math.abs(/of (\d+)ns total/.exec(top)[1] / weight - 1) < 0.02, top);
  assert.match(sh("go tool pprof -raw cycles.pb.gz"), /PeriodType: cpu nanoseconds/);

  const cli = (words) => sh(`PROFILER_CLI_SESSION_DIR=sessions profiler-cli ${words}`);
  cli("load cycles.json");
  t.after(() => cli("stop"));
  const half = JSON.parse(cli("thread functions --json")).functions.find(({ name }) => name === "half");
  assert.ok(Math.abs(half.totalSamples - 200) < 30, JSON.stringify(half));
  const { samples } = JSON.parse(sh("cat cycles.json")).threads[0];
  assert.ok(samples.threadCPUDelta.length > 100);
  assert.ok(samples.weightType === "tracing-ms" && samples.threadCPUDelta.every((time) => time > 0));
});

test("the Firefox Profiler gets threads, times, lines and inlined frames", (t) => {
  const cli = (words) => sh(`PROFILER_CLI_SESSION_DIR=sessions profiler-cli ${words}`);
  sh("sampler export --format firefox -o profile.json.gz");
  cli("load profile.json.gz");
  t.after(() => cli("stop"));
  cli(`thread select ${/(t-\d+) +chain/.exec(cli("thread list"))[1]}`);
  assert.match(cli("thread samples-top-down"), /chain!outer.*\n.*chain!middle.*\n.*chain!wrapper.*\n.*chain!core/);
  const core = JSON.parse(cli("thread functions --json")).functions.find(({ name }) => name === "core");
  assert.ok(Math.abs(core.selfSamples - hotspot("core").weight / 1e6) < 1e-3, JSON.stringify(core));
  assert.match(cli(`function annotate ${core.functionHandle}`), /chain\.c\n.*\n +4 +[\d.]+ms/s);
  assert.match(cli("thread functions"), /core/);
  cli(`zoom push 0,${report("").elapsed / 4e9}`);
  assert.doesNotMatch(cli("thread functions"), /core/);
});

test("the Firefox Profiler shows a wait in any range of it", (t) => {
  const cli = (words) => sh(`PROFILER_CLI_SESSION_DIR=sessions profiler-cli ${words}`);
  sh(
    "sampler record -q -e cpu-clock --wall -o nap.data -- sleep 0.5; sampler export -i nap.data -e wall --format firefox -o nap.json",
  );
  cli("load nap.json");
  t.after(() => cli("stop"));
  cli("zoom push 0.2,0.3");
  assert.match(cli("thread functions"), /wait: sleep/);
});

test("the Firefox Profiler gets spans as markers", (t) => {
  const cli = (words) => sh(`PROFILER_CLI_SESSION_DIR=sessions profiler-cli ${words}`);
  sh(
    "build marked.c; sampler record -q -e cpu-clock -o marked.data -- ./marked; sampler export -i marked.data --format firefox -o marked.json",
  );
  cli("load marked.json");
  t.after(() => cli("stop"));
  const markers = cli("thread markers");
  assert.ok(/parse +10 markers/.test(markers) && markers.includes("user reads"), markers);
});

test("speedscope gets threads, names and units", async (t) => {
  sh("sampler export --format speedscope -o profile.speedscope.json");
  const browser = await launch();
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(pathToFileURL(join(import.meta.dirname, "../node_modules/speedscope/dist/release/index.html")).href);
  await page.setInputFiles("input[type=file]", join(folder, "profile.speedscope.json"));
  await page
    .getByText(/^split \(pid \d+\): split/)
    .first()
    .waitFor();
  await page.getByText("Sandwich").click();
  const { weight } = hotspot("half");
  assert.ok((await page.locator("tr", { hasText: "half" }).innerText()).includes(`${(weight / 1e6).toFixed(2)}ms`));
});

test("speedscope reads the text of `script` as perf's", async (t) => {
  sh("sampler script --process split > perf.txt");
  const browser = await launch();
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(pathToFileURL(join(import.meta.dirname, "../node_modules/speedscope/dist/release/index.html")).href);
  await page.setInputFiles("input[type=file]", join(folder, "perf.txt"));
  await page
    .getByText(/split pid: \d+ tid: \d+/)
    .first()
    .waitFor();
  await page.getByText("Sandwich").click();
  await page.locator("tr", { hasText: "half" }).first().waitFor();
});

test("the Firefox Profiler gets each process's command line", (t) => {
  const cli = (words) => sh(`PROFILER_CLI_SESSION_DIR=sessions profiler-cli ${words}`);
  sh("sampler export --format firefox -o processes.json");
  cli("load processes.json");
  t.after(() => cli("stop"));
  assert.match(cli("profile info"), /split 400/);
});
