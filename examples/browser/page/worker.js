// Runs scripts off the page's thread. Each run gets a new instance, so its memory goes back to the browser.
import { ConsoleStdout, File, OpenFile, PreopenDirectory, WASI, wasi as codes } from "@bjorn3/browser_wasi_shim";

const PERIOD_MS = 20;
const MESSAGES_A_PERIOD = 200;
let periodEnd = 0;
let sent = 0;

/** Sends each event at once. A flood makes the script wait, so that the page still answers to Stop. */
function send(event) {
  if (++sent > MESSAGES_A_PERIOD) {
    while (performance.now() < periodEnd);
    periodEnd = performance.now() + PERIOD_MS;
    sent = 0;
  }
  postMessage(event);
}

function makeRoot(files) {
  const root = new PreopenDirectory("/", new Map());
  for (const [path, contents] of files) {
    const names = path.split("/");
    let folder = root.dir;
    for (const name of names.slice(0, -1)) {
      if (!folder.contents.has(name)) folder.create_entry_for_path(name, true);
      folder = folder.contents.get(name);
    }
    folder.contents.set(names.at(-1), new File(contents));
  }
  return root;
}

function* filesIn(folder, prefix = "") {
  for (const [name, entry] of folder.contents) {
    if (entry instanceof File) yield [prefix + name, entry];
    else yield* filesIn(entry, `${prefix}${name}/`);
  }
}

/**
 * Tells the page of each file as it is closed or renamed, since Stop ends the worker without warning.
 * Gives a function that reports the open ones too.
 */
function reportFiles(wasi, root) {
  let known = new Map(filesIn(root.dir));
  const written = new Set();
  let hasChanges = false;

  function report() {
    if (!hasChanges) return;
    const now = new Map(filesIn(root.dir));
    for (const [path, file] of now) {
      if (known.get(path) !== file || written.has(file)) send({ kind: "file", path, contents: file.data.slice() });
    }
    for (const path of known.keys()) if (!now.has(path)) send({ kind: "file", path });
    known = now;
    written.clear();
    hasChanges = false;
  }

  function after(names, action) {
    for (const name of names) {
      const call = wasi.wasiImport[name];
      wasi.wasiImport[name] = (...given) => {
        const code = call(...given);
        action(...given);
        return code;
      };
    }
  }
  after(["fd_write", "fd_pwrite", "fd_filestat_set_size"], (descriptor) => {
    const file = wasi.fds[descriptor]?.file;
    if (file) written.add(file);
    hasChanges ||= Boolean(file);
  });
  after(["path_rename", "path_unlink_file"], () => (hasChanges = true));
  after(["fd_close", "fd_sync", "path_rename", "path_unlink_file"], report);
  return report;
}

onmessage = async ({ data: { program, files, path, words } }) => {
  const complaints = [];
  try {
    const root = makeRoot(files);
    const stdout = ConsoleStdout.lineBuffered((line) => {
      report();
      send(JSON.parse(line));
    });
    const stderr = ConsoleStdout.lineBuffered((line) => complaints.push(line));
    const streams = [new OpenFile(new File([])), stdout, stderr, root];
    const wasi = new WASI(["nnscript", path, ...words], [], streams, { debug: false });
    // Nothing here is a link. The shim would say that it cannot tell, and then no path could be made canonical.
    wasi.wasiImport.path_readlink = () => codes.ERRNO_INVAL;
    const report = reportFiles(wasi, root);
    wasi.start(await WebAssembly.instantiate(program, { wasi_snapshot_preview1: wasi.wasiImport }));
  } catch (error) {
    send({ kind: "end", error: [`error: ${error.message}`, ...complaints].join("\n") });
  }
};
