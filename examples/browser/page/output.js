// What a script prints, and its errors.
import { element } from "./elements.js";

const MOST_LINES = 1000;
/** Within this many pixels of the end, the view follows new lines. */
const NEAR_THE_END = 24;
/** The lines of an error that quote the script. They must not wrap, or the caret would point elsewhere. */
const EXCERPT = /((?:^ *\d* \|.*\n?)+)/m;

export function createOutput(area) {
  let unshown = [];
  let dropped = 0;
  let isFollowing = true;
  let lastTop = 0;

  // A smooth scroll starts slowly, so the next line would undo it before it had left the end.
  area.addEventListener("wheel", ({ deltaY }) => (isFollowing &&= deltaY >= 0 || lastTop === 0), { passive: true });
  area.addEventListener("scroll", () => {
    const gap = area.scrollHeight - area.scrollTop - area.clientHeight;
    if (area.scrollTop < lastTop && gap > 1) isFollowing = false;
    if (area.scrollTop > lastTop && gap < NEAR_THE_END) isFollowing = true;
    lastTop = area.scrollTop;
  });

  function show() {
    if (unshown.length === 0) return;
    area.append(...unshown.splice(0));
    for (; area.childElementCount > MOST_LINES; dropped++) area.firstChild.remove();
    area.dataset.dropped = dropped > 0 ? `${dropped} earlier lines are not kept` : "";
    if (isFollowing) area.scrollTop = area.scrollHeight;
    lastTop = area.scrollTop;
  }

  function print(text, className) {
    if (unshown.length === 0) requestAnimationFrame(show);
    unshown.push(element("div", { textContent: text || " ", className }));
    // A hidden tab draws no frames.
    if (unshown.length >= MOST_LINES) show();
  }

  function fail(text) {
    // WASI's error numbers mean nothing to anyone.
    const missing = "there is no such file; add it under Files";
    const plain = text.replace(/No such file or directory \(os error 44\)/i, missing).replace(/ \(os error \d+\)/, "");
    const parts = plain.split(EXCERPT).map((part, index) => element(index % 2 ? "pre" : "div", { textContent: part }));
    const error = element("div", { className: "error" }, ...parts);
    unshown.push(error);
    show();
    error.scrollIntoView({ block: "nearest" });
    for (const excerpt of error.querySelectorAll("pre")) {
      const lines = excerpt.textContent.trimEnd().split("\n");
      const caret = lines.at(-1).indexOf("^") / Math.max(...lines.map((line) => line.length));
      excerpt.scrollLeft = caret * excerpt.scrollWidth - excerpt.clientWidth / 2;
    }
  }

  function clear() {
    unshown = [];
    dropped = 0;
    isFollowing = true;
    area.replaceChildren();
    area.dataset.dropped = "";
  }

  return { print, fail, show, clear };
}
