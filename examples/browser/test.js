// Drives the built page in a real Chromium.
import assert from "node:assert/strict";
import { after, before, beforeEach, test } from "node:test";
import { open, run, type } from "./site.js";

let page, close;
const uncaught = [];

before(async () => {
  ({ page, close } = await open());
  page.on("pageerror", (error) => uncaught.push(error));
  // Notes the memory figures on their way from the worker to the chart.
  await page.addInitScript(() => {
    window.readings = [];
    window.Worker = class extends Worker {
      constructor(...given) {
        super(...given);
        this.addEventListener("message", ({ data }) => readings.push(...data.filter(({ kind }) => kind === "memory")));
      }
    };
  });
});
beforeEach(() => page.reload());
after(async () => {
  await close();
  assert.deepEqual(uncaught, []);
});

async function runExample(path, words = "") {
  await page.getByLabel("Example").selectOption(path);
  await page.getByLabel("Arguments").fill(words);
  return run(page);
}

async function runScript(script) {
  await page.locator("#run:enabled").waitFor();
  await type(page, script);
  return run(page);
}

test("the digits example trains as well as on a desktop, and fills both charts", async () => {
  const { state, output } = await runExample("train.rhai");
  assert.equal(state, "finished", output);
  assert.ok(Number(output.match(/held-out rows: ([\d.]+)%/)[1]) > 97, output);
  await page
    .locator("#loss")
    .getByText(/training 0\.0/)
    .waitFor();
  await page.locator("#memory").getByText("tensors 0 kB").waitFor();
});

test("fitting repeatedly leaves WebAssembly's memory flat", async () => {
  const { state, output } = await runExample("leaks/fit_repeatedly.rhai", process.env.FULL_SIZE ? "" : "samples=1024");
  assert.equal(state, "finished", output);
  const sizes = await page.evaluate(() => readings.map(({ wasm }) => wasm));
  assert.ok(sizes.length >= 10);
  assert.equal(sizes.at(-1), sizes[Math.ceil(sizes.length / 5)]);
  console.log(`${sizes.at(-1)} bytes, over ${sizes.length} readings`);
});

test("a real leak grows that memory, and is blamed on its line", async () => {
  const { state, output } = await runExample("leaks/fit_repeatedly.rhai", "samples=1024 leak=true");
  assert.equal(state, "failed");
  assert.match(output, /memory grew by[^]*fit_repeatedly\.rhai:\d+/);
  const sizes = await page.evaluate(() => readings.map(({ wasm }) => wasm));
  assert.ok(sizes.at(-1) > sizes[Math.ceil(sizes.length / 5)]);
});

test("one script imports and saves, and the next loads what it saved", async () => {
  for (const path of ["penguins/train.rhai", "penguins/score.rhai"]) {
    const { state, output } = await runExample(path);
    assert.equal(state, "finished", output);
  }
  assert.match((await runScript('print(read_csv("scored.csv").len())')).output, /^3\s*$/);
});

test("every other example starts, and can be stopped", async () => {
  await page.locator("#run:enabled").waitFor();
  for (const path of await page.locator("option").evaluateAll((options) => options.map(({ value }) => value))) {
    if (path.startsWith("penguins/")) continue;
    await page.getByLabel("Example").selectOption(path);
    await page.evaluate(() => (readings.length = 0));
    await page.getByRole("button", { name: "Run" }).click();
    await page.waitForFunction(() => readings.length > 10 || document.querySelector("#stop").disabled);
    await page.evaluate(() => document.querySelector("#stop").click());
    const state = await page.locator("#status").getAttribute("data-state");
    assert.match(state, /stopped|finished/, `${path}: ${await page.locator("#output").innerText()}`);
  }
});

test("Stop ends a script that prints for ever, and the next one runs", async () => {
  await page.locator("#run:enabled").waitFor();
  await type(page, 'loop { print("again"); }');
  await page.getByRole("button", { name: "Run" }).click();
  await page.locator("#output", { hasText: "again" }).waitFor();
  await page.getByRole("button", { name: "Stop" }).click();
  await page.getByText(/Stopped after/).waitFor();
  assert.deepEqual(await runScript("print(ones([3]).sum().item())"), { state: "finished", output: "3.0" });
});

test("mistakes are errors with a place, and output is only ever text", async () => {
  for (const [script, expected] of [
    ["ones([2]) + ones([3])", /train\.rhai:1:\d+/],
    ["fn f(n) { f(n + 1) } f(0)", /calls are nested/],
    ["ones([30000, 30000])", /too many elements/],
    ["let kept = []; loop { kept.push(zeros([200000000])); }", /out of memory/],
    ['print("<b>bold</b>"); throw "<i>no</i>"', /<b>bold<\/b>[^]*<i>no<\/i>/],
  ]) {
    const { state, output } = await runScript(script);
    assert.equal(state, "failed", script);
    assert.match(output, expected);
  }
});
