// The chosen runs' configs, key by key.

import { html } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Card, Problem, Table } from "../widgets.js";

function flattened(section, prefix = "") {
  return Object.entries(section).flatMap(([name, value]) =>
    value?.constructor === Object && Object.keys(value).length ? flattened(value, `${prefix}${name}.`) : [[prefix + name, JSON.stringify(value)]],
  );
}

export function Config({ runs }) {
  const { answers, error, isCurrent } = useAnswers("config", runs.map((run) => ({ run: run.name })));
  if (error || !isCurrent) return html`<${Problem} text=${error} />`;
  const maps = answers.map((each) => new Map(flattened(each)));
  const rows = [...new Set(maps.flatMap((map) => [...map.keys()]))].map((key) => [key, ...maps.map((map) => map.get(key))]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const card = (title, some) => html`<${Card} title=${title}><${Table} kind="keyed" headings=${["Key", ...runs.map((run) => run.name)]} rows=${some} /><//>`;
  return [differing.length > 0 && card("What differs", differing), card("Every key", rows)];
}
