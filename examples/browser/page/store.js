// The files that scripts see: the bundled ones, under whatever the user has added, edited or saved.
import { del, entries, set } from "idb-keyval";

const isSame = (a, b) => a.length === b.length && a.every((byte, index) => byte === b[index]);

/** `texts` has the bundled files. `onChange` is given a path, and `onError` the reason that one could not be kept. */
export async function openStore(texts, onChange, onError) {
  const bundled = new Map(Object.entries(texts).map(([path, text]) => [path, new TextEncoder().encode(text)]));
  const own = new Map(await entries().catch((error) => (onError(error), [])));

  /** Brings the bundled file back, if there is one. */
  function remove(path) {
    own.delete(path);
    del(path).catch(onError);
    onChange(path);
  }

  function write(path, bytes) {
    if (bundled.has(path) && isSame(bundled.get(path), bytes)) return remove(path);
    own.set(path, bytes);
    set(path, bytes).catch(onError);
    onChange(path);
  }

  return {
    all: () => new Map([...bundled, ...own]),
    read: (path) => own.get(path) ?? bundled.get(path),
    isBundled: (path) => bundled.has(path),
    isOwn: (path) => own.has(path),
    write,
    remove,
  };
}
