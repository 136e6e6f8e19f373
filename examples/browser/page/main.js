// Ties the editor, the files, the buttons, the charts and the output to the worker.
import { split } from "shlex";
import { createChart } from "./chart.js";
import { createEditor } from "./editor.js";
import { $, bytes, element, short } from "./elements.js";
import { EXAMPLES } from "./examples.js";
import { addFiles, discard, download, showFiles } from "./files.js";
import { createOutput } from "./output.js";
import { openStore } from "./store.js";
import "./style.css";

const TEXT = /\.(rhai|csv|tsv|txt|json|md)$/i;
const PICTURES = { svg: "image/svg+xml", png: "image/png", jpg: "image/jpeg", jpeg: "image/jpeg" };
const MOST_EDITED_BYTES = 5e6;
const examples = Object.assign({}, ...Object.values(EXAMPLES));

const editor = createEditor($("editor"), start, keepEdit);
const output = createOutput($("output"));
const loss = createChart(
  $("loss"),
  { loss: { label: "training", colour: "blue" }, val_loss: { label: "validation", colour: "orange" } },
  (epoch) => (Number.isInteger(epoch) ? epoch : ""),
  short,
);
const memory = createChart(
  $("memory"),
  {
    tensors: { label: "tensors", colour: "green", showsPeak: true },
    heap: { label: "heap", colour: "blue" },
    wasm: { label: "WebAssembly", colour: "violet" },
  },
  (seconds) => `${short(seconds)} s`,
  bytes,
);

let program, store, worker;
/** The file that Run runs, and the one that is shown, which may be another that it imports or reads. */
let script, opened;
/** The run under way, if there is one. */
let run;

// ---- Files

/** The bytes that the editor last showed or made, so that its own edits are not loaded back into it. */
let shown;
let listing;

function keepEdit(text) {
  shown = new TextEncoder().encode(text);
  store.write(opened, shown);
}

function onFileChange(path) {
  listing ||= requestAnimationFrame(() => {
    listing = 0;
    showFiles($("list"), store, open);
    fillMenu();
  });
  if (!store.read(script)) choose("train.rhai");
  else if (path === opened) open(store.read(path) ? path : script);
}

function open(path) {
  const contents = store.read(path);
  const type = PICTURES[path.split(".").at(-1).toLowerCase()];
  if (!type && (!TEXT.test(path) || contents.length > MOST_EDITED_BYTES)) return download(path, contents);
  if (type) {
    const image = $("picture").firstChild;
    URL.revokeObjectURL(image.src);
    Object.assign(image, { alt: path, src: URL.createObjectURL(new Blob([contents], { type })) });
  } else if (path !== opened || contents !== shown) {
    editor.show(new TextDecoder().decode(contents), path === opened);
  }
  opened = path;
  shown = contents;
  $("editor").hidden = Boolean(type);
  $("picture").hidden = !type;
  $("path").textContent = path;
  $("restore").hidden = !(store.isBundled(path) && store.isOwn(path));
  $("back").hidden = path === script;
  $("back").textContent = `Back to ${script}`;
}

function fillMenu() {
  const group = (label, paths) =>
    element("optgroup", { label }, ...paths.map((path) => new Option(examples[path]?.title ?? path, path)));
  const groups = Object.entries(EXAMPLES).map(([label, members]) => group(label, Object.keys(members)));
  const own = [...store.all().keys()].filter((path) => path.endsWith(".rhai") && !store.isBundled(path));
  if (own.length > 0) groups.push(group("Your scripts", own));
  $("example").replaceChildren(...groups);
  $("example").value = script;
}

function choose(path) {
  script = path;
  localStorage.script = path;
  $("example").value = path;
  $("arguments").value = localStorage[`arguments of ${path}`] ?? examples[path]?.words ?? "";
  $("leak").hidden = !path.startsWith("leaks/");
  $("leak").control.checked = false;
  open(path);
}

// ---- Running

function setStatus(state, text, fraction = 0) {
  $("status").dataset.state = state;
  $("status").textContent = text;
  $("progress").style.width = `${100 * fraction}%`;
  $("run").disabled = state === "running" || !program;
  $("stop").disabled = state !== "running";
}

const seconds = () => (performance.now() - run.started) / 1000;

function showProgress({ epoch, epochs, step, steps, logs }) {
  const scores = Object.entries(logs).map(([name, value]) => ` · ${name} ${value === null ? "nan" : short(value)}`);
  setStatus("running", `Epoch ${epoch} of ${epochs}${scores.join("")}`, (epoch - 1 + step / steps) / epochs);
}

function finish(state, verb) {
  output.show();
  setStatus(state, `${verb} after ${short(seconds())} s`);
  run = undefined;
}

const handlers = {
  print: ({ text }) => output.print(text, "result"),
  warning: ({ text }) => output.print(`warning: ${text}`, "warning"),
  file: ({ path, contents }) => (contents ? store.write(path, contents) : store.remove(path)),
  memory(figures) {
    run.peak = Math.max(run.peak, figures.tensors);
    memory.add(seconds(), figures);
  },
  round: ({ done, rounds }) => setStatus("running", `Round ${done} of ${rounds}`, done / rounds),
  step: showProgress,
  epoch(status) {
    showProgress(status);
    loss.add(++run.epochs, status.logs);
  },
  end({ error, peak, last }) {
    // The peak may have come after the last reading.
    if (peak > run.peak) handlers.memory({ ...last, tensors: peak });
    if (last) memory.add(seconds() + 0.001, last);
    if (error) output.fail(error);
    finish(error ? "failed" : "finished", error ? "Failed" : "Finished");
  },
};

function start() {
  if (run || !program) return;
  [loss, memory, output].forEach((panel) => panel.clear());
  for (const label of document.querySelectorAll("#results .source, .chart .source")) label.textContent = script;
  run = { started: performance.now(), epochs: 0, peak: 0 };
  setStatus("running", "Running");
  let words;
  try {
    words = split($("arguments").value);
  } catch {
    return handlers.end({ error: "error: the arguments have a quotation mark that is never closed" });
  }
  if ($("leak").control.checked) words.push("leak=true");
  worker ??= Object.assign(new Worker("worker.js", { type: "module" }), {
    onmessage: ({ data }) => handlers[data.kind](data),
    onerror: () => {
      output.fail("error: the worker could not be started");
      stop();
    },
  });
  worker.postMessage({ program, files: store.all(), path: script, words });
}

function stop() {
  worker.onmessage = null;
  worker.terminate();
  worker = undefined;
  finish("stopped", "Stopped");
}

// ---- Starting up

async function load() {
  const get = async (name) => {
    const response = await fetch(name);
    if (!response.ok) throw new Error(`${name} gave status ${response.status}`);
    return response;
  };
  const warn = (error) =>
    output.print(`warning: this browser will not keep your files, so download them: ${error?.message}`, "warning");
  const compiled = get("nnscript.wasm").then(async (file) => WebAssembly.compile(await file.arrayBuffer()));
  store = await openStore(await (await get("files.json")).json(), onFileChange, warn);
  fillMenu();
  choose(store.read(localStorage.script) ? localStorage.script : "train.rhai");
  showFiles($("list"), store, open);
  program = await compiled;
  setStatus("ready", "Ready. Everything runs on this device.");
}

const add = (files) => addFiles(store, [...files]).catch((error) => output.fail(`error: ${error.message}`));

$("example").addEventListener("change", () => choose($("example").value));
$("run").addEventListener("click", start);
$("stop").addEventListener("click", stop);
$("back").addEventListener("click", () => open(script));
$("restore").addEventListener("click", () => discard(store, opened));
$("arguments").addEventListener("input", () => (localStorage[`arguments of ${script}`] = $("arguments").value));
$("arguments").addEventListener("keydown", ({ key }) => key === "Enter" && start());
$("add").addEventListener("click", () => $("chooser").click());
$("chooser").addEventListener("change", ({ target }) => add(target.files).then(() => (target.value = "")));
// Before the editor sees them, since it would paste a dropped file into the script.
for (const name of ["dragover", "drop"]) {
  const take = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    event.stopPropagation();
    if (name === "drop") add(event.dataTransfer.files);
  };
  addEventListener(name, take, { capture: true });
}
load().catch((error) => setStatus("failed", `Cannot load: ${error.message}`));
