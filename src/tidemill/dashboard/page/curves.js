// The curves of the chosen runs: first those that matter most, then any other metric.

import { chart } from "./chart.js";
import { h, note, show } from "./dom.js";
import { fetchJson, freshLink, whenChanged } from "./state.js";

const MAIN = {
  "reward/mean": "Reward",
  "eval/reward": "Held-out reward",
  "distill/kl": "KL to the teacher",
  "eval/kl": "Held-out KL to the teacher",
  "train/kl": "KL to the starting model",
  "train/entropy": "Entropy",
  "distill/entropy": "Entropy of the student's samples",
  "rollout/response_length": "Tokens in an answer",
  "train/logprob_gap": "Log-probability gap",
  "rollout/groups_without_spread": "Groups without spread",
  "rollout/truncated": "Share of answers cut off",
  "train/grad_norm": "Gradient norm",
  "train/loss": "Loss",
};
const MAX_OTHERS = 90;
const settings = { smoothing: 0.6, filter: "", isOpen: false };

export function curves(element, runs) {
  let data = [];
  const [main, others] = [h("div", { class: "charts" }), h("div", { class: "charts" })];

  function chartOf(key) {
    const series = runs.map((run, index) => data[index][key] && { ...run, ...data[index][key] }).filter(Boolean);
    const split = /(^|\/)eval\//.test(key) ? "eval" : "train";
    const onStep = (step) => (location.hash = freshLink({ tab: "Rollouts", split, step }));
    return chart(MAIN[key] ?? key, series, { subtitle: MAIN[key] && key, smoothing: settings.smoothing, onStep });
  }

  function draw() {
    const keys = [...new Set(data.flatMap(Object.keys))].sort();
    show(main, keys.length ? Object.keys(MAIN).filter((key) => keys.includes(key)).map(chartOf) : note("No step has ended yet."));
    const rest = keys.filter((key) => settings.isOpen && !(key in MAIN) && key.includes(settings.filter));
    show(others, rest.slice(0, MAX_OTHERS).map(chartOf), rest.length > MAX_OTHERS && note("There are more: type part of a name."));
  }

  const setting = (name, read) => (event) => {
    settings[name] = read(event.target);
    draw();
  };
  const slider = { type: "range", min: 0, max: 0.95, step: 0.05, value: settings.smoothing };
  const filter = { type: "search", placeholder: "Part of a name", "aria-label": "Metrics to show", value: settings.filter };
  show(
    element,
    h(
      "div",
      { class: "toolbar" },
      h("label", {}, "Smoothing", h("input", { ...slider, oninput: setting("smoothing", (input) => +input.value) })),
      note("Click a curve to read that step's rollouts. Tick other runs to compare."),
    ),
    main,
    h(
      "details",
      { open: settings.isOpen, ontoggle: setting("isOpen", (details) => details.open) },
      h("summary", {}, "All other metrics"),
      h("div", { class: "toolbar" }, h("input", { ...filter, oninput: setting("filter", (input) => input.value) })),
      others,
    ),
  );
  const update = whenChanged((fresh) => {
    data = fresh;
    draw();
  });
  return async () => update(await Promise.all(runs.map((run) => fetchJson("curves", { run: run.name }))));
}
