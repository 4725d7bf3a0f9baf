// The frame: the list of runs, the main run's heading, and the tabs.

import { address, change, freshLink, useRedrawOnNavigation } from "./address.js";
import { whole } from "./format.js";
import { html, preact, useLayoutEffect, useRef } from "./libraries.js";
import { useAnswers } from "./requests.js";
import { Cluster } from "./tabs/cluster.js";
import { Config } from "./tabs/config.js";
import { Curves } from "./tabs/curves.js";
import { Failures } from "./tabs/failures.js";
import { HeldOut } from "./tabs/held-out.js";
import { Rollouts } from "./tabs/rollouts.js";
import { Time } from "./tabs/time.js";
import { visitId } from "./visits.js";
import { Note, Problem } from "./widgets.js";

const COLOURS = 8;
// Each is given the main `run`, and the chosen `runs` with that one first.
const TABS = { Curves, Rollouts, "Held out": HeldOut, Time, Cluster, Failures, Config };

function RunItem({ run, chosen }) {
  const index = chosen.findIndex((each) => each.name === run.name);
  const others = chosen.slice(1).map((each) => each.name).filter((name) => name !== run.name);
  const compare = () => change({ with: index < 0 ? [...others, run.name] : others }, { inPlace: true });
  return html`
    <li class=${index === 0 ? "main" : null} style=${{ borderLeftColor: chosen[index]?.colour ?? "transparent" }}>
      <a href=${freshLink({ run: run.name, with: others, tab: address().get("tab") })}>
        ${run.name}
        <small><span class=${run.state}>${run.state}</span> ${run.steps && `${whole(run.step)} / ${whole(run.steps)}`}</small>
      </a>
      <input type="checkbox" aria-label="Compare with ${run.name}" checked=${index >= 0} disabled=${index === 0 || !chosen.length} onChange=${compare} />
    </li>
  `;
}

function Heading({ run }) {
  const early = run.has_stopped_early && `stopped early at step ${whole(run.step)}`;
  const best = Number.isInteger(run.best_step) && `best checkpoint at step ${whole(run.best_step)}`;
  return html`
    <header>
      <h2>${run.name}</h2>
      <${Note}>${[run.model, run.algorithm, early, best, run.path].filter(Boolean).join(" · ")}<//>
    </header>
    <div>${run.warnings.map((text) => html`<p class="warning">${text}</p>`)}</div>
  `;
}

function View({ runs }) {
  const tab = Object.hasOwn(TABS, address().get("tab")) ? address().get("tab") : "Curves";
  const view = useRef();
  const visit = useRef(visitId());
  // A link that leads away takes the focus with it, and the next Tab would start from the top of the page.
  useLayoutEffect(() => {
    if (visit.current !== visitId() && document.activeElement === document.body) view.current.focus({ preventScroll: true });
    visit.current = visitId();
  });
  const tabLink = (name) => html`<a href=${freshLink({ tab: name })} aria-current=${name === tab ? "page" : null}>${name}</a>`;
  return html`
    <${Heading} run=${runs[0]} />
    <nav>${Object.keys(TABS).map(tabLink)}</nav>
    <div id="view" tabindex="-1" ref=${view}><${TABS[tab]} key=${runs[0].name} run=${runs[0]} runs=${runs} /></div>
  `;
}

function App() {
  useRedrawOnNavigation();
  const { answers, error } = useAnswers("runs", [{}]);
  const [runs = []] = answers ?? [];
  const named = (name) => runs.find((run) => run.name === name);
  const mainName = address().get("run") ?? (runs.find((run) => run.state === "live") ?? runs[0])?.name;
  const names = [...new Set([mainName, ...address().getAll("with")])].filter(Boolean);
  const found = named(mainName) ? names.map(named).filter(Boolean) : [];
  const chosen = found.map((run, index) => ({ ...run, colour: `var(--series-${index % COLOURS})` }));
  const missing = answers ? names.filter((name) => !named(name)) : [];
  useLayoutEffect(() => {
    document.title = mainName ? `${mainName} · Tidemill` : "Tidemill";
    if (mainName) change({ run: mainName }, { inPlace: true });
  });
  return html`
    <aside>
      <h1><img src="icon.svg" alt="" width="22" height="22" /> Tidemill</h1>
      <ul id="runs" aria-label="Runs">${runs.map((run) => html`<${RunItem} key=${run.name} run=${run} chosen=${chosen} />`)}</ul>
    </aside>
    <main>
      <${Problem} text=${error} />
      <div>${missing.map((name) => html`<p class="warning" role="alert">There is no run “${name}” in the dashboard's folders. It may have been moved or deleted.</p>`)}</div>
      ${answers && !names.length && html`<${Note}>No run yet. One will show when it starts.<//>`}
      ${chosen.length > 0 && html`<${View} runs=${chosen} />`}
    </main>
  `;
}

preact.render(html`<${App} />`, document.body);
