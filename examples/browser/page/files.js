// The list of files, and the ways in and out of it.
import { bytes, element } from "./elements.js";

/** A script that writes more files than this still has them all. */
const MOST_LISTED = 500;

export function download(path, contents) {
  const href = URL.createObjectURL(new Blob([contents]));
  element("a", { href, download: path.split("/").at(-1) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Lists the user's files first. `onOpen` is given a path. */
export function showFiles(list, store, onOpen) {
  const button = (textContent, path, onclick) =>
    element("button", { textContent, ariaLabel: `${textContent} ${path}`, onclick });

  function row([path, contents]) {
    const name = element("button", { className: "name", textContent: path, ariaLabel: `Open ${path}` });
    name.onclick = () => onOpen(path);
    const isEdited = store.isOwn(path) && store.isBundled(path);
    const note = element("span", { textContent: (isEdited ? "changed · " : "") + bytes(contents.length) });
    const item = element("li", { className: store.isOwn(path) ? "own" : "" }, name, note);
    if (store.isOwn(path)) item.append(button(isEdited ? "Restore" : "Delete", path, () => discard(store, path)));
    item.append(button("Download", path, () => download(path, store.read(path))));
    return item;
  }

  const files = [...store.all()].sort(([a], [b]) => store.isOwn(b) - store.isOwn(a) || a.localeCompare(b));
  list.replaceChildren(...files.slice(0, MOST_LISTED).map(row));
  if (files.length > MOST_LISTED) list.append(element("li", { textContent: `and ${files.length - MOST_LISTED} more` }));
}

export function discard(store, path) {
  const question = store.isBundled(path) ? `Discard your changes to ${path}?` : `Delete ${path}?`;
  if (confirm(question)) store.remove(path);
}

/** Puts the files at the top, where a script finds them by their bare names. */
export async function addFiles(store, files) {
  for (const file of files) {
    if (store.isOwn(file.name) && !confirm(`Replace ${file.name}?`)) continue;
    store.write(file.name, new Uint8Array(await file.arrayBuffer()));
  }
}
