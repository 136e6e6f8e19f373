// Runs scripts off the page's thread. Each run gets a new instance, so its memory goes back to the browser.
import { ConsoleStdout, File, OpenFile, PreopenDirectory, WASI, wasi as codes } from "@bjorn3/browser_wasi_shim";

/** What scripts read and write. It lasts as long as the worker, so one script can load what another saved. */
const root = new PreopenDirectory("/", new Map());

function write(path, text) {
  const names = path.split("/");
  let folder = root.dir;
  for (const name of names.slice(0, -1)) {
    if (!folder.contents.has(name)) folder.create_entry_for_path(name, true);
    folder = folder.contents.get(name);
  }
  folder.contents.set(names.at(-1), new File(new TextEncoder().encode(text)));
}

const PERIOD_MS = 100;
const MESSAGES_A_PERIOD = 50;
let [period, sent, waiting] = [0, 0, []];

/** Sends events at once while they are few. A flood goes in batches, so that the page still answers to Stop. */
function send(event) {
  waiting.push(event);
  const now = Math.floor(performance.now() / PERIOD_MS);
  if (now !== period) [period, sent] = [now, 0];
  if (sent++ < MESSAGES_A_PERIOD || event.kind === "end") postMessage(waiting.splice(0));
}

onmessage = async ({ data: { program, files, path, words } }) => {
  const complaints = [];
  try {
    for (const [path, text] of Object.entries(files)) write(path, text);
    const stdout = ConsoleStdout.lineBuffered((line) => send(JSON.parse(line)));
    const stderr = ConsoleStdout.lineBuffered((line) => complaints.push(line));
    const streams = [new OpenFile(new File([])), stdout, stderr, root];
    const wasi = new WASI(["nnscript", path, ...words], [], streams, { debug: false });
    // Nothing here is a link. The shim would say that it cannot tell, and then no path could be made canonical.
    wasi.wasiImport.path_readlink = () => codes.ERRNO_INVAL;
    wasi.start(await WebAssembly.instantiate(program, { wasi_snapshot_preview1: wasi.wasiImport }));
  } catch (error) {
    send({ kind: "end", error: [`error: ${error.message}`, ...complaints].join("\n") });
  }
};
