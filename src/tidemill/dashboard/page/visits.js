// What the reader has done in each entry of the browser's history: scrolled, unfolded, asked for more. Back, Forward and
// a reload bring it back. The browser can't, since a view's contents arrive after it has tried.

import { useState } from "./libraries.js";

const KEPT_VISITS = 50;

const visits = new Map(JSON.parse(sessionStorage.visits ?? "[]"));
let id;
let wantedScroll = null;
let held;

export const visitId = () => id;
export const recall = (key) => visits.get(id)[key];
export const remember = (key, value) => (visits.get(id)[key] = value);

// As `useState`, for the present visit. The key must be unique on the page.
export function useRemembered(key, initial) {
  const [, redraw] = useState();
  return [recall(key) ?? initial, (value) => redraw({ value: remember(key, value) })];
}

const rememberScroll = () => remember("scroll", wantedScroll ?? scrollY);

function enter() {
  if (id) rememberScroll();
  if (!history.state?.id) history.replaceState({ id: `${Date.now()}-${Math.random()}` }, "");
  id = history.state.id;
  if (!visits.has(id)) visits.set(id, {});
}

// The page grows and shrinks as its contents come, so the place is held until the reader does something.
function holdScroll() {
  if (wantedScroll === null) return;
  scrollTo(0, wantedScroll);
  held = { at: scrollY, height: document.body.offsetHeight };
}

const release = () => (wantedScroll = null);

function navigated() {
  enter();
  wantedScroll = recall("scroll") ?? 0;
  holdScroll();
}

history.scrollRestoration = "manual";
navigated();
addEventListener("popstate", navigated);
addEventListener("addresschange", () => {
  enter();
  release();
});
new ResizeObserver(holdScroll).observe(document.body);
for (const name of ["pointerdown", "keydown"]) addEventListener(name, release, true);
addEventListener("scroll", () => held.height === document.body.offsetHeight && held.at !== scrollY && release());
addEventListener("pagehide", () => {
  rememberScroll();
  sessionStorage.visits = JSON.stringify([...visits].slice(-KEPT_VISITS));
});
