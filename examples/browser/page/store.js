// The files that scripts see: the bundled ones, under whatever the user has added, edited or saved.
import { del, entries, set } from "idb-keyval";

/** What `localStorage` takes quickly, and well within its quota. */
const MOST_STASHED_BYTES = 200_000;

const isSame = (a, b) => a.length === b.length && a.every((byte, index) => byte === b[index]);

/**
 * Leaving the page aborts the writes that IndexedDB has not finished. So these are stashed in `localStorage`, which
 * writes at once, and if they are too large for that, the user is asked before leaving.
 */
function guardPending(pending) {
  const total = () => [...pending.values()].reduce((sum, bytes) => sum + (bytes?.length ?? 0), 0);
  const isSmall = () => total() <= MOST_STASHED_BYTES;
  addEventListener("beforeunload", (event) => isSmall() || event.preventDefault());
  addEventListener("pagehide", () => {
    if (pending.size === 0 || !isSmall()) return;
    localStorage.pending = JSON.stringify([...pending].map(([path, bytes]) => [path, bytes && [...bytes]]));
  });
}

function takeStashed() {
  const stashed = JSON.parse(localStorage.pending ?? "[]");
  delete localStorage.pending;
  return stashed.map(([path, bytes]) => [path, bytes && Uint8Array.from(bytes)]);
}

/** `texts` has the bundled files. `onChange` is given a path, and `onError` the reason that one could not be kept. */
export async function openStore(texts, onChange, onError) {
  const bundled = new Map(Object.entries(texts).map(([path, text]) => [path, new TextEncoder().encode(text)]));
  const own = new Map(await entries().catch((error) => (onError(error), [])));
  const pending = new Map();

  /** `bytes` is null to remove the user's file. */
  async function keep(path, bytes) {
    if (bytes) own.set(path, bytes);
    else own.delete(path);
    pending.set(path, bytes);
    await (bytes ? set(path, bytes) : del(path)).catch(onError);
    if (pending.get(path) === bytes) pending.delete(path);
  }

  /** Brings the bundled file back, if there is one. */
  function remove(path) {
    keep(path, null);
    onChange(path);
  }

  function write(path, bytes) {
    if (bundled.has(path) && isSame(bundled.get(path), bytes)) return remove(path);
    keep(path, bytes);
    onChange(path);
  }

  guardPending(pending);
  for (const [path, bytes] of takeStashed()) keep(path, bytes);

  return {
    all: () => new Map([...bundled, ...own]),
    read: (path) => own.get(path) ?? bundled.get(path),
    isBundled: (path) => bundled.has(path),
    isOwn: (path) => own.has(path),
    write,
    remove,
  };
}
