// What `tidemill status` shows of a live run.

import { html } from "../libraries.js";
import { useAnswers } from "../requests.js";
import { Card, Note, Problem, Table } from "../widgets.js";

const Sheet = ({ title, headings, rows, count }) => html`
  <${Card} title=${title}>
    <${Table} headings=${headings} rows=${rows} />
    ${count > rows.length && html`<${Note}>and ${count - rows.length} more<//>`}
  <//>
`;

export function Cluster({ run }) {
  const { answers: [status] = [], error } = useAnswers("cluster", [{ run: run.name }]);
  if (error || !status) return html`<${Problem} text=${error} />`;
  if (!status.headlines.length) return html`<${Note}>Nodes, blocks, runners and the store are shown while the run goes.<//>`;
  return html`
    <${Card}>${status.headlines.map((line) => html`<div class="headline">${line}</div>`)}<//>
    ${status.sheets.map((sheet) => html`<${Sheet} key=${sheet.title} ...${sheet} />`)}
  `;
}
