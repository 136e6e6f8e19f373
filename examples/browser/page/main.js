// Ties the editor, the buttons, the charts and the output to the worker.
import { createChart } from "./chart.js";
import { createEditor } from "./editor.js";
import "./style.css";

const EXAMPLES = {
  Models: {
    "train.rhai": "Handwritten digits",
    "forecast.rhai": "Forecasting with a GRU",
    "transformer.rhai": "A small transformer",
    "vae.rhai": "Variational autoencoder",
    "cart_pole.rhai": "Policy gradient",
    "penguins/train.rhai": "Penguins: train and save",
    "penguins/score.rhai": "Penguins: load and score",
  },
  "Leaks that were reported elsewhere": {
    "leaks/fit_repeatedly.rhai": "Fitting again and again",
    "leaks/cnn_in_a_loop.rhai": "A CNN in a loop",
    "leaks/lstm_many_epochs.rhai": "An LSTM for many epochs",
    "leaks/throwaway_layers.rhai": "Throwaway layers",
  },
};
const MOST_LINES = 1000;

const $ = (id) => document.getElementById(id);
const short = (number) => String(Number(number.toPrecision(3)));
const bytes = (count) => (count >= 1e6 ? `${short(count / 1e6)} MB` : `${short(count / 1e3)} kB`);

const editor = createEditor($("editor"), start);
const loss = createChart(
  $("loss"),
  { loss: { label: "training", colour: "blue" }, val_loss: { label: "validation", colour: "orange" } },
  (epoch) => (Number.isInteger(epoch) ? epoch : ""),
  short,
);
const memory = createChart(
  $("memory"),
  {
    tensors: { label: "tensors", colour: "green" },
    heap: { label: "heap", colour: "blue" },
    wasm: { label: "WebAssembly", colour: "violet" },
  },
  (seconds) => `${short(seconds)} s`,
  bytes,
);

let program, files, path, worker;
/** The run under way, if there is one. */
let run;

function setStatus(state, text, fraction = 0) {
  $("status").dataset.state = state;
  $("status").textContent = text;
  $("progress").style.width = `${100 * fraction}%`;
  $("run").disabled = state === "running" || !program;
  $("stop").disabled = state !== "running";
}

/** Lines wait here until the events that came with them have been handled. */
let unshown = [];
const print = (text, kind) => unshown.push({ textContent: text || " ", className: kind });

function showOutput() {
  const [output, lines] = [$("output"), unshown.slice(-MOST_LINES)];
  unshown = [];
  if (lines.length === 0) return;
  output.append(...lines.map((line) => Object.assign(document.createElement("div"), line)));
  while (output.childElementCount > MOST_LINES) output.firstChild.remove();
  requestAnimationFrame(() => (output.scrollTop = output.scrollHeight));
}

const seconds = () => (performance.now() - run.started) / 1000;

function showProgress({ epoch, epochs, step, steps, logs }) {
  const scores = Object.entries(logs).map(([name, value]) => ` · ${name} ${value === null ? "nan" : short(value)}`);
  setStatus("running", `Epoch ${epoch} of ${epochs}${scores.join("")}`, (epoch - 1 + step / steps) / epochs);
}

function finish(state, verb) {
  setStatus(state, `${verb} after ${short(seconds())} s`);
  run = undefined;
}

const handlers = {
  print: ({ text }) => print(text, "result"),
  warning: ({ text }) => print(`warning: ${text}`, "warning"),
  memory: (figures) => memory.add(seconds(), figures),
  step: showProgress,
  epoch(status) {
    showProgress(status);
    loss.add(++run.epochs, status.logs);
  },
  end({ error }) {
    if (error) print(error, "error");
    finish(error ? "failed" : "finished", error ? "Failed" : "Finished");
  },
};

function start() {
  if (run || !program) return;
  files[path] = editor.text();
  [loss, memory].forEach((chart) => chart.clear());
  $("output").replaceChildren();
  run = { started: performance.now(), epochs: 0 };
  setStatus("running", "Running");
  worker ??= Object.assign(new Worker("worker.js", { type: "module" }), {
    onmessage({ data }) {
      data.forEach((event) => handlers[event.kind](event));
      showOutput();
    },
    onerror: () => {
      print("error: the worker could not be started", "error");
      showOutput();
      stop();
    },
  });
  worker.postMessage({ program, files, path, words: $("arguments").value.split(/\s+/).filter(Boolean) });
}

function stop() {
  worker.onmessage = null;
  worker.terminate();
  worker = undefined;
  finish("stopped", "Stopped");
}

function choose() {
  if (path) files[path] = editor.text();
  path = $("example").value;
  editor.show(files[path]);
  $("path").textContent = path;
  $("arguments").value = "";
}

async function load() {
  const download = async (name) => {
    const response = await fetch(name);
    if (!response.ok) throw new Error(`${name} gave status ${response.status}`);
    return response;
  };
  const compiled = download("nnscript.wasm").then(async (file) => WebAssembly.compile(await file.arrayBuffer()));
  files = await (await download("files.json")).json();
  for (const [label, examples] of Object.entries(EXAMPLES)) {
    const group = $("example").appendChild(Object.assign(document.createElement("optgroup"), { label }));
    group.append(...Object.entries(examples).map(([path, title]) => new Option(title, path)));
  }
  choose();
  program = await compiled;
  setStatus("ready", "Ready. Everything runs on this device.");
}

$("example").onchange = choose;
$("run").onclick = start;
$("stop").onclick = stop;
$("arguments").onkeydown = ({ key }) => key === "Enter" && start();
load().catch((error) => setStatus("failed", `Cannot load: ${error.message}`));
