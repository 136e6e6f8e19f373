// Drives the built page in a real browser, with real key presses.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { after, afterEach, before, beforeEach, test } from "node:test";
import { downloads, here, open, run, serve, type } from "./site.js";

let page, visit, close;
const uncaught = [];

async function begin(options) {
  page = await visit(options);
  page.on("pageerror", (error) => uncaught.push(error));
  page.on("dialog", (dialog) => dialog.accept());
  // Notes the memory figures on their way from the worker to the chart.
  await page.evaluate(() => {
    window.readings = [];
    window.Worker = class extends Worker {
      constructor(...given) {
        super(...given);
        this.addEventListener("message", ({ data }) => data.kind === "memory" && readings.push(data));
      }
    };
  });
  await page.locator("#run:enabled").waitFor();
}

before(async () => ({ visit, close } = await open()));
beforeEach(() => begin());
afterEach(() => page.close());
after(async () => {
  await close();
  assert.deepEqual(uncaught, []);
});

const button = (name) => page.getByRole("button", { name, exact: true });
const editorText = () => page.getByRole("textbox", { name: "Script" }).innerText();

async function typeArguments(words) {
  await page.getByLabel("Arguments").focus();
  await page.keyboard.press("ControlOrMeta+a");
  await page.keyboard.press("Backspace");
  await page.keyboard.type(words);
}

/** Makes every later write to IndexedDB wait until the page is left, as on a very slow disk. */
const stallStorage = () =>
  page.evaluate(async () => {
    const opening = indexedDB.open("keyval-store");
    await new Promise((resolve) => (opening.onsuccess = resolve));
    const files = opening.result.transaction("keyval", "readwrite").objectStore("keyval");
    const stall = () => (files.count().onsuccess = stall);
    stall();
  });

async function reload() {
  await page.reload();
  await page.locator("#run:enabled").waitFor();
}

/** Gives the file's text. It is looked for on disk, since Firefox sends no event for it. */
async function download(name) {
  rmSync(downloads, { recursive: true, force: true });
  mkdirSync(downloads);
  await button(`Download ${name}`).click();
  for (let tries = 0; tries < 100; tries++) {
    await page.waitForTimeout(100);
    const files = readdirSync(downloads);
    const isComplete = files.length === 1 && !/\.(part|crdownload)$/.test(files[0]);
    const text = isComplete && readFileSync(join(downloads, files[0]), "utf8");
    if (text) return text;
  }
}

async function runExample(path, words) {
  await page.getByLabel("Example").selectOption(path);
  if (words !== undefined) await typeArguments(words);
  return run(page);
}

async function startScript(script, awaited) {
  await type(page, script);
  await button("Run").click();
  await page.locator("#output", { hasText: awaited }).waitFor();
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
  await page.locator("#memory").getByText("tensors 0 kB, peak").waitFor();
});

test("fitting repeatedly leaves WebAssembly's memory flat", async () => {
  const { state, output } = await runExample("leaks/fit_repeatedly.rhai", process.env.FULL_SIZE ? "" : undefined);
  assert.equal(state, "finished", output);
  assert.match(output, /No leak/);
  const sizes = await page.evaluate(() => readings.map(({ wasm }) => wasm));
  assert.ok(sizes.length >= 10);
  assert.equal(sizes.at(-1), sizes[Math.ceil(sizes.length / 5)]);
  console.log(`${sizes.at(-1)} bytes, over ${sizes.length} readings`);
});

test("a real leak grows that memory, and is blamed on its line", async () => {
  await page.getByLabel("Example").selectOption("leaks/fit_repeatedly.rhai");
  await page.getByLabel("Plant a leak").check();
  const [{ state, output }] = await Promise.all([run(page), page.getByText(/Round \d+ of 100/).waitFor()]);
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
    await button("Run").click();
    await page.waitForFunction(() => readings.length > 10 || document.querySelector("#stop").disabled);
    await page.evaluate(() => document.querySelector("#stop").click());
    const state = await page.locator("#status").getAttribute("data-state");
    assert.match(state, /stopped|finished/, `${path}: ${await page.locator("#output").innerText()}`);
  }
});

test("Stop ends a script that prints for ever, and the next one runs", async () => {
  await page.locator("#run:enabled").waitFor();
  await type(page, 'loop { print("again"); }');
  await button("Run").click();
  await page.locator("#output", { hasText: "again" }).waitFor();
  await button("Stop").click();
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

test("arguments are typed, may be quoted, and Tab and Enter work there", async () => {
  await type(page, 'print(args(#{ name: "", n: 0 }).to_json())');
  await typeArguments('name="two words" n=3');
  await page.keyboard.press("Tab");
  assert.equal(await page.evaluate(() => document.activeElement.id), "run");
  await page.keyboard.press("Shift+Tab");
  await page.keyboard.press("Enter");
  await page.locator("#output", { hasText: '{"n":3,"name":"two words"}' }).waitFor();
  await typeArguments('name="two');
  assert.match((await run(page)).output, /never closed/);
});

test("an edit outlasts a reload, and the original can be had back", async () => {
  await page.getByLabel("Example").selectOption("vae.rhai");
  const original = readFileSync(join(here, "../vae.rhai"), "utf8");
  // The editor draws only the lines near the screen, so the whole file is checked by downloading it.
  async function assertOriginal() {
    assert.equal((await editorText()).split("\n")[0], original.split("\n")[0]);
    assert.equal(await download("vae.rhai"), original);
  }
  await stallStorage();
  await page.getByRole("textbox", { name: "Script" }).focus();
  await page.keyboard.press("ControlOrMeta+a");
  await page.keyboard.type("// mine");
  await button("Restore vae.rhai").waitFor();
  await reload();
  assert.equal(await editorText(), "// mine");
  await stallStorage();
  await button("Restore the original").click();
  await assertOriginal();
  await reload();
  await assertOriginal();
});

test("files are added by choosing or dropping, and what a script saves is opened or downloaded", async () => {
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), button("Add files").click()]);
  await chooser.setFiles({ name: "my data.csv", mimeType: "text/csv", buffer: Buffer.from("a,b\n1,2\n3,4\n") });
  const dataTransfer = await page.evaluateHandle(() => {
    const transfer = new DataTransfer();
    transfer.items.add(new File(['write_csv("out.csv", read_csv("my data.csv").select(["b"]));\n'], "mine.rhai"));
    return transfer;
  });
  await page.locator(".cm-content").dispatchEvent("drop", { dataTransfer });
  await button("Open mine.rhai").waitFor();
  assert.equal((await runExample("mine.rhai")).state, "finished");
  assert.equal(await download("out.csv"), "b\n2\n4\n");

  assert.equal((await runScript('plot(#{ loss: [2.0, 1.0] }, "loss.svg")')).state, "finished");
  await button("Open loss.svg").click();
  await page.waitForFunction(() => document.querySelector("#picture img").naturalWidth > 0);
  await button("Delete loss.svg").click();
  assert.equal(await page.locator("#path").innerText(), "mine.rhai");
});

test("an imported file can be opened and edited, and Run still runs the script", async () => {
  await page.getByLabel("Example").selectOption("penguins/train.rhai");
  await button("Open penguins/features.rhai").click();
  const { output } = await runScript('throw "from the import"');
  assert.match(output, /from the import[^]*features\.rhai/);
  await button("Back to penguins/train.rhai").click();
  assert.match(await editorText(), /Tells three species/);
});

test("saved files and changes to bundled ones outlast Stop and a reload", async () => {
  const saves =
    'Sequential([Input([2]), Dense(7)]).save("m.safetensors"); write_csv("data/penguins.csv", Table(#{ a: [5] }));';
  await startScript(`${saves} print("saved"); loop {}`, "saved");
  await button("Stop").click();
  await reload();
  const loads = 'print(`${load_model("m.safetensors").count_params()} ${read_csv("data/penguins.csv").len()}`)';
  assert.deepEqual(await runScript(loads), { state: "finished", output: "21 1" });
});

test("all that was printed shows during a long operation, and stays where it was scrolled to", async () => {
  await startScript("for i in 0..700 { print(`line ${i}`); } ones([9000, 9000]) @ ones([9000, 9000]);", "line 699");
  await button("Stop").click();
  assert.equal(await page.locator("#output div").count(), 700);

  await startScript("for i in 0..200 { print(i); } for i in 0..500 { sleep(0.02); print(`late ${i}`); }", "late 1");
  await page.locator("#output").hover();
  await page.mouse.wheel(0, -100_000);
  // Firefox scrolls by at most a page for each turn of the wheel.
  const scrolledAt = async (hasText) => {
    await page.locator("#output", { hasText }).waitFor();
    return page.locator("#output").evaluate((output) => output.scrollTop);
  };
  const top = await scrolledAt("late 60");
  assert.equal(await scrolledAt("late 120"), top);
  await page.locator("#output").evaluate((output) => (output.scrollTop = output.scrollHeight));
  assert.ok((await scrolledAt("late 200")) < (await scrolledAt("late 260")), "it follows again from the end");
});

test("results name their script when another is chosen", async () => {
  await startScript('print("first"); loop {}', "first");
  await page.getByLabel("Example").selectOption("vae.rhai");
  assert.deepEqual(await page.locator("#results .source, .chart .source").allInnerTexts(), Array(3).fill("train.rhai"));
});

test("a tensor that is made and dropped at once shows as the peak", async () => {
  await runScript("ones([25000000]);");
  await page.locator("#memory").getByText("tensors 0 kB, peak 100 MB").waitFor();
});

test("a missing file is called that", async () => {
  const { output } = await runScript('read_csv("absent.csv")');
  assert.match(output, /no such file; add it under Files/);
  assert.doesNotMatch(output, /os error/);
});

test("in the dark on a phone, searching is readable and an error's caret is on the screen", async () => {
  await page.close();
  await begin({ colorScheme: "dark", viewport: { width: 375, height: 667 } });
  await type(page, `let ${"long_".repeat(12)} = 1; missing_name;`);
  await page.keyboard.press("ControlOrMeta+f");
  const colours = await page.locator(".cm-textfield[main-field]").evaluate((field) => {
    const { color, backgroundColor } = getComputedStyle(field);
    return [color, backgroundColor].map((colour) => Number(colour.match(/\d+/)[0]));
  });
  assert.ok(colours[0] - colours[1] > 150, String(colours));

  await run(page);
  const caret = await page.locator("#output pre").evaluate((excerpt) => {
    const range = new Range();
    range.setStart(excerpt.firstChild, excerpt.textContent.indexOf("^"));
    range.setEnd(excerpt.firstChild, excerpt.textContent.indexOf("^") + 1);
    return range.getBoundingClientRect().toJSON();
  });
  assert.ok(caret.left > 0 && caret.right < 375 && caret.top > 0 && caret.bottom < 667, JSON.stringify(caret));
});

test("a port that is taken gives a message, and no stack trace", async () => {
  const taken = await serve(0);
  const env = { ...process.env, PORT: new URL(taken.url).port };
  const { status, stderr } = spawnSync("node", ["serve.js"], { cwd: here, env, encoding: "utf8", timeout: 20_000 });
  await taken.close();
  assert.equal(status, 1);
  assert.match(stderr, /^Cannot serve on port \d+: .*\nSet PORT.*\n$/);
});
