// Small helpers for making elements and writing numbers in them.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const short = (number) => String(Number(number.toPrecision(3)));
export const bytes = (count) => (count >= 1e6 ? `${short(count / 1e6)} MB` : `${short(count / 1e3)} kB`);
