// The tasks that have failed or were dropped, by cause.

import { freshLink } from "../address.js";
import { count, taskName, whole } from "../format.js";
import { html } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Card, Note, Problem } from "../widgets.js";

function Cause({ cause: { outcome, heading, place, tasks, count: all, last_step: lastStep } }) {
  const task = ({ split, source, row, step }) => html`
    <a href=${freshLink({ tab: "Rollouts", split, source, row, step })}>${split} ${taskName({ source, row })} at step ${whole(step)}</a>
  `;
  return html`
    <${Card} title="${count(all, "task")} ${outcome}: ${heading}">
      ${place && html`<${Note}>In ${place}<//>`}
      ${tasks[0].error.trim() !== heading && html`<pre>${tasks[0].error}</pre>`}
      <p class="note tasks">${tasks.map(task)}${all > tasks.length && html`<span>and more, up to step ${whole(lastStep)}</span>`}</p>
    <//>
  `;
}

export function Failures({ run }) {
  const { answers: [causes] = [], error } = useAnswers("failures", [{ run: run.name }]);
  const episodes = html`<a href=${freshLink({ tab: "Rollouts", only: "error" })}>among the rollouts</a>`;
  return html`
    <${Problem} text=${error} />
    <div>${causes?.map((cause) => html`<${Cause} key=${cause.tasks[0].task} cause=${cause} />`)}</div>
    ${causes?.length === 0 && html`<${Note}>No task has failed or been dropped.<//>`}
    ${causes && html`<${Note}>An error that ended one episode, and not its task, is ${episodes}.<//>`}
  `;
}
