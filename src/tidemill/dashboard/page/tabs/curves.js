// The curves of the chosen runs: first those that matter most, then any other metric.

import { address, change, freshLink } from "../address.js";
import { Chart } from "../charts/chart.js";
import { html, useMemo } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Details, Note, Problem } from "../widgets.js";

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
const [USUAL_SMOOTHING, MAX_SMOOTHING] = [0.6, 0.95];

// The rollouts that a metric was measured on.
function filtersOf(key, run) {
  const source = run.sources.find((name) => key.startsWith(`mixture/${name}/`));
  const metric = source ? key.slice(`mixture/${source}/`.length) : key;
  const split = /^eval\/(kl|entropy)/.test(metric) ? "sampled" : /^eval\/|^time\/eval$/.test(metric) ? "eval" : "train";
  return { split, source };
}

// For each metric, the curves of the runs that have it.
function byMetric(answers, runs) {
  const keys = [...new Set(answers.flatMap(Object.keys))].sort();
  const curvesOf = (key) => runs.flatMap((run, index) => (answers[index][key] ? [{ ...run, ...answers[index][key] }] : []));
  return new Map(keys.map((key) => [key, curvesOf(key)]));
}

export function Curves({ runs }) {
  const { answers, error, isCurrent } = useAnswers("curves", runs.map((run) => ({ run: run.name })));
  const metrics = useMemo(() => answers && byMetric(answers, runs), [answers]);
  const asked = Number.parseFloat(address().get("smoothing"));
  const smoothing = asked >= 0 && asked <= MAX_SMOOTHING ? asked : USUAL_SMOOTHING;
  const filter = address().get("metrics");

  function chart(key) {
    const open = (run, step) => {
      const others = runs.map((each) => each.name).filter((name) => name !== run.name);
      location.hash = freshLink({ run: run.name, with: others, tab: "Rollouts", ...filtersOf(key, run), step });
    };
    return html`<${Chart} key=${key} title=${MAIN[key] ?? key} subtitle=${MAIN[key] && key} curves=${metrics.get(key)} smoothing=${smoothing} onOpen=${open} />`;
  }

  if (!metrics?.size) return error ? html`<${Problem} text=${error} />` : isCurrent && html`<${Note}>No step has ended yet.<//>`;
  const others = [...metrics.keys()].filter((key) => !Object.hasOwn(MAIN, key) && key.includes(filter));
  const main = new Set([runs[0].algorithm === "sft" && "train/loss", ...Object.keys(MAIN)]);
  const set = (name) => (event) => change({ [name]: event.target.value }, { inPlace: true });
  return html`
    <${Problem} text=${error} />
    <div class="toolbar">
      <label>Smoothing <input type="range" min="0" max=${MAX_SMOOTHING} step="0.05" value=${smoothing} onInput=${set("smoothing")} /></label>
      <${Note}>Click a curve, or use the arrow keys and Enter, to read that step's rollouts. Tick other runs to compare.<//>
    </div>
    <div class="charts">${[...main].filter((key) => metrics.has(key)).map(chart)}</div>
    <${Details} summary="All other metrics" isOpen=${filter !== null} onToggle=${(isOpen) => change({ metrics: isOpen ? "" : null }, { inPlace: true })}>
      <div class="toolbar">
        <input type="search" placeholder="Part of a name" aria-label="Metrics to show" value=${filter} onInput=${set("metrics")} />
      </div>
      <div class="charts">${others.slice(0, MAX_OTHERS).map(chart)}</div>
      ${others.length > MAX_OTHERS && html`<${Note}>There are more: type part of a name.<//>`}
    <//>
  `;
}
