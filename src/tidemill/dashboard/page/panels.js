// The smaller tabs: where a step's time goes, the cluster, failures, and the config.

import { chart } from "./chart.js";
import { count, h, note, number, show, table } from "./dom.js";
import { followLink } from "./rollouts.js";
import { fetchJson, freshLink, whenChanged } from "./state.js";

const STAGES = { "time/rollout": "Sampling", "time/train": "Training", "time/publish": "Sending weights" };

function panel(path, draw, { ofAll = false } = {}) {
  return (element, runs) => {
    const update = whenChanged((data) => show(element, draw(ofAll ? data : data[0], runs)));
    return async () => update(await Promise.all(runs.slice(0, ofAll ? undefined : 1).map((run) => fetchJson(path, { run: run.name }))));
  };
}

function duration(seconds) {
  return seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export const time = panel("curves", (curves) => {
  const whole = curves["time/step"];
  if (!whole) return note("No step has ended yet.");
  const stages = Object.keys(STAGES).filter((key) => curves[key]).map((key) => ({ name: STAGES[key], ...curves[key] }));
  const rest = (all, of) => Math.max(0, stages.reduce((left, stage) => left - of(stage), all));
  const values = whole.values.map((all, index) => rest(all, (stage) => stage.values[index]));
  stages.push({ name: "Recording", steps: whole.steps, values, total: rest(whole.total, (stage) => stage.total) });
  const series = stages.map((stage, index) => ({ ...stage, colour: `var(--series-${index})` }));
  const row = (name, total) => [name, duration(total), `${number((100 * total) / whole.total)}%`];
  const rows = [
    ...series.map(({ name, total }) => row(name, total)),
    curves["time/model"] && row("Of all that, the trainer's device waited for", whole.total - curves["time/model"].total),
    curves["time/eval"] && ["Evaluating, between steps", duration(curves["time/eval"].total), ""],
  ];
  return [
    chart("Seconds in a step", series, { stacked: true, width: 1100 }),
    h("section", { class: "card" }, table(["Stage", "In all", "Share of the steps"], rows.filter(Boolean))),
  ];
});

export const cluster = panel("cluster", ({ headlines, sheets: tables }) => {
  if (!headlines.length) return note("Nodes, blocks, runners and the store are shown while the run goes.");
  const card = ({ title, headings, rows, count: all }) =>
    h("section", { class: "card" }, h("h3", {}, title), table(headings, rows), all > rows.length && note(`and ${all - rows.length} more`));
  return [h("section", { class: "card" }, headlines.map((line) => h("div", {}, line))), tables.map(card)];
});

export const failures = panel("failures", (causes) => {
  const task = (each) => h("a", { href: followLink(each) }, `${each.split} ${each.source} row ${each.row} at step ${each.step}`);
  const card = (cause) =>
    h(
      "section",
      { class: "card" },
      h("h3", {}, `${count(cause.count, "task")} ${cause.outcome}: ${cause.gist}`),
      cause.message.trim() !== cause.gist && h("pre", {}, cause.message),
      h("p", { class: "note tasks" }, cause.tasks.map(task), cause.count > cause.tasks.length && `and more, up to step ${cause.last_step}`),
    );
  const episodes = h("a", { href: freshLink({ tab: "Rollouts", only: "error" }) }, "among the rollouts");
  return [
    causes.length ? causes.map(card) : note("No task has failed or been dropped."),
    note("An error that ended one episode, and not its task, is ", episodes, "."),
  ];
});

function flattened(section, prefix = "") {
  return Object.entries(section).flatMap(([name, value]) =>
    value?.constructor === Object && Object.keys(value).length ? flattened(value, `${prefix}${name}.`) : [[prefix + name, JSON.stringify(value)]],
  );
}

export const config = panel(
  "config",
  (configs, runs) => {
    const maps = configs.map((each) => new Map(flattened(each)));
    const rows = [...new Set(maps.flatMap((map) => [...map.keys()]))].map((key) => [key, ...maps.map((map) => map.get(key))]);
    const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
    const card = (title, some) => h("section", { class: "card" }, h("h3", {}, title), table(["Key", ...runs.map((run) => run.name)], some));
    return [differing.length > 0 && card("What differs", differing), card("Every key", rows)];
  },
  { ofAll: true },
);
