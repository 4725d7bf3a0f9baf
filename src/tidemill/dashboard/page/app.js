// The list of runs, the tabs, and keeping the present view up to date.

import { curves } from "./curves.js";
import { h, note, show } from "./dom.js";
import { cluster, config, failures, time } from "./panels.js";
import { rollouts } from "./rollouts.js";
import { fetchJson, freshLink, link, state, whenChanged } from "./state.js";

const REFRESH_MS = 3000;
const COLOURS = 8;
// Each draws into an element, given the chosen runs with the main one first, and returns a function that refreshes it.
const TABS = { Curves: curves, Rollouts: rollouts, Time: time, Cluster: cluster, Failures: failures, Config: config };

const byId = (id) => document.getElementById(id);
let runs = [];
let view = {};

function chosenRuns() {
  const named = (name) => runs.find((run) => run.name === name);
  const main = named(state().get("run")) ?? runs.find((run) => run.state === "live") ?? runs[0];
  const chosen = [...new Set([main, ...state().getAll("with").map(named)])].filter(Boolean);
  return chosen.map((run, index) => ({ ...run, colour: `var(--series-${index % COLOURS})` }));
}

const progress = (run) => (run.steps ? `${run.step.toLocaleString("en")} / ${run.steps.toLocaleString("en")}` : "");

function runItem(run, chosen) {
  const index = chosen.findIndex((each) => each.name === run.name);
  const others = chosen.slice(1).map((each) => each.name).filter((name) => name !== run.name);
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Compare with ${run.name}`,
    checked: index >= 0,
    disabled: index === 0,
    onchange: () => (location.hash = link({ with: index < 0 ? [...others, run.name] : others })),
  });
  const href = freshLink({ run: run.name, with: others, tab: state().get("tab") });
  const details = h("small", {}, h("span", { class: run.state }, run.state), " ", progress(run));
  const style = { borderLeftColor: chosen[index]?.colour ?? "transparent" };
  return h("li", { class: index === 0 ? "main" : null, style }, h("a", { href }, run.name, details), box);
}

const drawFrame = whenChanged(({ chosen, tab }) => {
  const [main] = chosen;
  document.title = main ? `${main.name} · Tidemill` : "Tidemill";
  show(byId("runs"), runs.map((run) => runItem(run, chosen)));
  const facts = main && [main.model, main.algorithm, main.path].filter(Boolean).join(" · ");
  show(byId("heading"), main ? [h("h2", {}, main.name), note(facts)] : note("No run yet. One will show when it starts."));
  show(byId("warnings"), main?.warnings.map((text) => h("p", { class: "warning" }, text)));
  const tabLink = (name) => h("a", { href: freshLink({ tab: name }), "aria-current": name === tab && "page" }, name);
  show(byId("tabs"), main && Object.keys(TABS).map(tabLink));
});

async function draw() {
  const chosen = chosenRuns();
  const tab = Object.hasOwn(TABS, state().get("tab")) ? state().get("tab") : "Curves";
  if (chosen.length && state().get("run") !== chosen[0].name) history.replaceState(null, "", link({ run: chosen[0].name }));
  drawFrame({ chosen, tab, runs });
  const key = JSON.stringify([location.hash, chosen.map((run) => run.name)]);
  if (key !== view.key) {
    const element = h("div");
    const hadFocus = byId("view").contains(document.activeElement) && document.activeElement.name;
    show(byId("view"), element);
    view = { key, refresh: chosen.length ? TABS[tab](element, chosen) : () => {} };
    if (hadFocus) element.querySelector(`[name=${hadFocus}]`)?.focus();
  }
  await view.refresh(chosen);
}

async function reporting(work) {
  try {
    await work();
    byId("error").hidden = true;
  } catch (error) {
    show(byId("error"), error.message).hidden = false;
  }
}

async function keepUpToDate() {
  if (!document.hidden || !view.key) {
    await reporting(async () => {
      runs = await fetchJson("runs");
      await draw();
    });
  }
  setTimeout(keepUpToDate, REFRESH_MS);
}

addEventListener("hashchange", () => reporting(draw));
keepUpToDate();
