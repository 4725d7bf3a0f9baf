// The rollout browser: filters, the groups that match, and one task followed through training.

import { change, link } from "../address.js";
import { Chart } from "../charts/chart.js";
import { whole } from "../format.js";
import { Filters, filters } from "../groups/filters.js";
import { GroupList } from "../groups/list.js";
import { html, useEffect, useMemo, useState } from "../libraries.js";
import { fetchJson, useAnswers } from "../requests.js";
import { visitId } from "../visits.js";
import { Problem } from "../widgets.js";

// It reads every step that had the task, however few of their groups are listed, and then those that the run adds.
function TaskChart({ run, task }) {
  const [points, setPoints] = useState({ steps: [], values: [] });
  const [error, setError] = useState();
  useEffect(() => {
    let isWanted = true;
    async function read() {
      const steps = points.steps.filter((step) => step <= run.step); // a resume may have rolled some back
      const values = points.values.slice(0, steps.length);
      for (let cursor = { at_step: (steps.at(-1) ?? -1) + 1 }; cursor; ) {
        const page = await fetchJson("task", { run: run.name, ...task, ...cursor });
        if (!isWanted) return;
        steps.push(...page.steps);
        values.push(...page.values);
        setPoints({ steps: [...steps], values: [...values] });
        cursor = page.next;
      }
    }
    read().then(() => setError(null), ({ message }) => setError(message));
    return () => (isWanted = false);
  }, [run.step]);
  const curves = useMemo(() => [{ name: run.name, colour: run.colour, ...points }], [points]);
  return html`
    <${Problem} text=${error} />
    ${points.steps.length > 1 && html`<${Chart} title="This task's mean reward" curves=${curves} onOpen=${(_, step) => change({ step })} />`}
  `;
}

function Neighbours({ run, task, step }) {
  const { answers: [steps = []] = [] } = useAnswers("steps", [{ run: run.name, ...task }], run.step);
  const to = (other, name, text) =>
    other === undefined
      ? html`<button aria-label=${name} aria-disabled="true">${text(name)}</button>`
      : html`<button aria-label=${name} onClick=${() => change({ step: other })}>${text(`Step ${whole(other)}`)}</button>`;
  return html`
    <div class="toolbar">
      ${to(steps.findLast((each) => each < step), "Previous step", (name) => `← ${name}`)}
      ${to(steps.find((each) => each > step), "Next step", (name) => `${name} →`)}
      <a href=${link({ step: null })}>All steps</a>
    </div>
  `;
}

export function Rollouts({ run }) {
  const query = filters();
  const isFollowing = "row" in query && "source" in query;
  const task = { split: query.split ?? "train", ...(isFollowing && { source: query.source, row: query.row }) };
  return html`
    <${Filters} query=${query} sources=${run.sources} />
    <div>${isFollowing && html`<${TaskChart} key=${JSON.stringify(task)} run=${run} task=${task} />`}</div>
    <div>${"step" in query && html`<${Neighbours} run=${run} task=${task} step=${Number(query.step)} />`}</div>
    <div><${GroupList} key=${visitId() + JSON.stringify(query)} run=${run} query=${query} /></div>
  `;
}
