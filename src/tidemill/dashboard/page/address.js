// What is shown is said by the address, so that a view can be linked to, reloaded and gone back to.

import { useLayoutEffect, useState } from "./libraries.js";

const KEPT_BETWEEN_TABS = ["run", "with", "smoothing", "metrics"];

export const address = () => new URLSearchParams(location.hash.slice(1));

// A link to the present view with these changes. Null removes a setting, and a list gives it several values.
export function link(changes, from = address()) {
  for (const [name, value] of Object.entries(changes)) {
    const values = [value ?? []].flat();
    if (values.length === 1) {
      from.set(name, values[0]);
    } else {
      from.delete(name);
      for (const each of values) from.append(name, each);
    }
  }
  return `#${from}`;
}

// A link to another view, without this one's filters.
export const freshLink = (changes) =>
  link(changes, new URLSearchParams([...address()].filter(([name]) => KEPT_BETWEEN_TABS.includes(name))));

// The settings with these names, as an object.
export const settings = (names) => Object.fromEntries([...address()].filter(([name]) => names.includes(name)));

// Changes the view without scrolling, which a link does. With `inPlace`, Back does not undo the change.
export function change(changes, { inPlace = false } = {}) {
  const changed = link(changes);
  if (changed === link({})) return;
  if (inPlace) history.replaceState(history.state, "", changed);
  else history.pushState(null, "", changed);
  dispatchEvent(new Event("addresschange"));
}

export function useRedrawOnNavigation() {
  const [, redraw] = useState();
  useLayoutEffect(() => {
    for (const name of ["popstate", "addresschange"]) addEventListener(name, redraw);
  }, []);
}
