// The held-out tasks that were won and lost between two evaluations.

import { address, change, settings } from "../address.js";
import { count, reward, signed, taskName, whole } from "../format.js";
import { Group } from "../groups/group.js";
import { html } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Card, Details, Note, Problem, Select } from "../widgets.js";

const KINDS = { won: "Won", lost: "Lost", unscored: "Without a score in one or both", tied: "Unchanged" };
const FIRST_PAGES = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, null]));

const Result = ({ value }) => (typeof value === "number" ? reward(value) : html`<span class="error">${value}</span>`);

function Answers({ run, task: { source, row }, steps }) {
  const queries = steps.map((step) => ({ run: run.name, split: "eval", step, source, row }));
  const { answers, error, isCurrent } = useAnswers("groups", queries, "once");
  const side = ({ groups: [group] }, index) =>
    group ? html`<${Group} group=${group} />` : html`<${Note}>Step ${whole(steps[index])} has no record of this task.<//>`;
  return html`<${Problem} text=${error} /><div class="sides">${isCurrent && answers.map(side)}</div>`;
}

function Task({ run, task, before, after }) {
  const name = `${task.source}/${task.row}`;
  const others = address().getAll("open").filter((each) => each !== name);
  // With the steps in the address, a live run's next evaluation does not replace what is being read.
  const toggle = (isOpen) => change({ before, after, open: isOpen ? [...others, name] : others }, { inPlace: true });
  const summary = html`
    <span class="name">${taskName(task)}</span>
    <span class="change"><${Result} value=${task.before} /> → <${Result} value=${task.after} /></span>
    <span class="question">${task.question}</span>
  `;
  return html`
    <${Details} kind="task" summary=${summary} isOpen=${address().has("open", name)} onToggle=${toggle}>
      <${Answers} run=${run} task=${task} steps=${[before, after]} />
    <//>
  `;
}

function Tasks({ run, kind, comparison }) {
  const { before, after, [kind]: { tasks, count: all, page, last_page: lastPage } } = comparison;
  const turnTo = (text, number) => {
    const exists = number >= 0 && number <= lastPage;
    return html`<button aria-disabled=${!exists} onClick=${() => exists && change({ before, after, [kind]: number })}>${text}</button>`;
  };
  return html`
    <${Card} title="${KINDS[kind]}: ${count(all, "task")}">
      <div>${tasks.map((task) => html`<${Task} key=${taskName(task)} run=${run} task=${task} before=${before} after=${after} />`)}</div>
      ${lastPage > 0 && html`<div class="toolbar">${turnTo("Previous", page - 1)} Page ${page + 1} of ${lastPage + 1} ${turnTo("Next", page + 1)}</div>`}
    <//>
  `;
}

function Verdict({ comparison: { difference, won, lost, tied, unscored } }) {
  if (!difference) return html`<p class="verdict">No task has a reward in both evaluations.</p>`;
  const { value, low, high } = difference;
  return html`
    <p class="verdict">
      The mean reward changed by <b>${signed(value)}</b> (95% interval ${signed(low)} to ${signed(high)})
      ${` on ${count(won.count + lost.count + tied.count, "task")}: ${whole(won.count)} won, ${whole(lost.count)} lost.`}
      ${low <= 0 && high >= 0 && " That may be chance."}
      ${unscored.count > 0 && html`<span class="error"> It leaves out ${count(unscored.count, "task")} without a score.</span>`}
    </p>
  `;
}

export function HeldOut({ run }) {
  const choice = settings(["before", "after", ...Object.keys(KINDS)]);
  const { answers: [comparison] = [], error } = useAnswers("evaluations", [{ run: run.name, ...choice }], `${run.step} ${run.state}`);
  if (!comparison) return html`<${Problem} text=${error} />`;
  const { steps, problem } = comparison;
  const select = (label, name) => {
    const choose = (event) => change({ [name]: event.target.value, open: null, ...FIRST_PAGES });
    const value = choice[name] ?? steps.at(name === "before" ? 0 : -1);
    return html`<${Select} label=${label} value=${value} options=${steps.map((step) => [step, whole(step)])} onChange=${choose} />`;
  };
  const tasks = (kind) => comparison[kind].count > 0 && html`<${Tasks} key=${kind} run=${run} kind=${kind} comparison=${comparison} />`;
  return html`
    <${Problem} text=${error ?? problem} />
    ${steps.length > 0 && html`<div class="toolbar">${select("From step", "before")}${select("To step", "after")}</div>`}
    ${!problem && steps.length < 2 && html`<${Note}>This compares two evaluations on data.eval, and the run has had ${steps.length ? "one" : "none"}.<//>`}
    ${"won" in comparison && html`<${Verdict} comparison=${comparison} />${Object.keys(KINDS).map(tasks)}`}
  `;
}
