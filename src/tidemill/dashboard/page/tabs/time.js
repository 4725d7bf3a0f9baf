// Where a step's time goes.

import { Chart } from "../charts/chart.js";
import { number } from "../format.js";
import { html, useMemo } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Card, Note, Problem, Table } from "../widgets.js";

const STAGES = { "time/rollout": "Sampling", "time/train": "Training", "time/publish": "Sending weights" };

function duration(seconds) {
  return seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

// A long run's points are at other steps for each stage, and its means are at the same.
const evenly = (curve) => ({ ...(curve.means ?? curve), total: curve.total });

function stagesOf(curves) {
  const whole = evenly(curves["time/step"]);
  const stages = Object.keys(STAGES).filter((key) => curves[key]).map((key) => ({ name: STAGES[key], ...evenly(curves[key]) }));
  const rest = (all, of) => Math.max(0, stages.reduce((left, stage) => left - of(stage), all));
  const values = whole.values.map((all, index) => rest(all, (stage) => stage.values[index]));
  const recording = { name: "Recording", steps: whole.steps, values, total: rest(whole.total, (stage) => stage.total) };
  return [...stages, recording].map((stage, index) => ({ ...stage, colour: `var(--series-${index})` }));
}

function Stages({ curves }) {
  const stages = useMemo(() => stagesOf(curves), [curves]);
  const all = curves["time/step"].total;
  const row = (name, total) => [name, duration(total), `${number((100 * total) / all)}%`];
  const rows = [
    ...stages.map(({ name, total }) => row(name, total)),
    curves["time/model"] && row("Of all that, the trainer's device waited for", all - curves["time/model"].total),
    curves["time/eval"] && ["Evaluating, between steps", duration(curves["time/eval"].total), ""],
  ];
  return html`
    <${Chart} title="Seconds in a step" subtitle=${curves["time/step"].means && "means of neighbouring steps"} curves=${stages} isStacked />
    <${Card}><${Table} headings=${["Stage", "In all", "Share of the steps"]} rows=${rows.filter(Boolean)} /><//>
  `;
}

export function Time({ run }) {
  const { answers: [curves] = [], error } = useAnswers("curves", [{ run: run.name }]);
  return html`
    <${Problem} text=${error} />
    ${curves && (curves["time/step"] ? html`<${Stages} curves=${curves} />` : html`<${Note}>No step has ended yet.<//>`)}
  `;
}
