// Small parts that several tabs use.

import { html } from "./libraries.js";
import { useRemembered } from "./visits.js";

export const Note = ({ children }) => html`<p class="note">${children}</p>`;

export const Problem = ({ text }) => text && html`<p class="error" role="alert">${text}</p>`;

export const Card = ({ title, children }) => html`<section class="card">${title && html`<h3>${title}</h3>`}${children}</section>`;

export const Table = ({ headings, rows, kind }) => html`
  <table class=${kind}>
    <thead><tr>${headings.map((text) => html`<th>${text}</th>`)}</tr></thead>
    <tbody>${rows.map((cells) => html`<tr>${cells.map((cell) => html`<td><div>${cell}</div></td>`)}</tr>`)}</tbody>
  </table>
`;

// `options` are pairs of a value and its text.
export const Select = ({ label, options, ...attributes }) => html`
  <label>
    ${label}
    <select ...${attributes}>${options.map(([value, text]) => html`<option value=${value}>${text}</option>`)}</select>
  </label>
`;

// Its children are drawn only while it is open.
export function Details({ summary, isOpen, onToggle, kind, children }) {
  const toggle = (event) => {
    event.preventDefault();
    onToggle(!isOpen);
  };
  return html`<details class=${kind} open=${isOpen}><summary onClick=${toggle}>${summary}</summary>${isOpen && children}</details>`;
}

// Details that are as the reader left them, after Back or a reload.
export function Fold({ name, startsOpen = false, ...others }) {
  const [isOpen, setOpen] = useRemembered(name, startsOpen);
  return html`<${Details} isOpen=${isOpen} onToggle=${setOpen} ...${others} />`;
}
