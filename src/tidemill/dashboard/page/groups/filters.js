// The form that chooses groups. A menu applies at once, and a field on Enter or when it is left.

import { change, settings } from "../address.js";
import { html, useLayoutEffect, useState } from "../libraries.js";
import { visitId } from "../visits.js";
import { Select } from "../widgets.js";

const NAMES = ["search", "within", "split", "source", "only", "step", "row", "min_reward", "max_reward", "oldest_first", "raw"];
const PARTS = { "": "Everything", answers: "Answers", thinking: "Thinking", prompts: "Prompts", observations: "Observations" };
// The text that the model saw has only two parts.
const RAW_PARTS = { thinking: "answers", observations: "prompts" };
const SPLITS = { train: "Training", eval: "Held out", sampled: "Held out, sampled" };
const KINDS = {
  "": "All",
  spread: "With spread",
  no_spread: "Without spread",
  cut_off: "Cut off",
  tool_call: "With a tool call",
  error: "With an error",
};

export function filters() {
  const query = settings(NAMES);
  return query.raw && Object.hasOwn(RAW_PARTS, query.within) ? { ...query, within: RAW_PARTS[query.within] } : query;
}

let isButtonDown = false;
addEventListener("mousedown", () => (isButtonDown = true), true);
for (const name of ["mouseup", "keydown", "dragend"]) addEventListener(name, () => (isButtonDown = false), true);

// A field is left when the mouse's button goes down. If the list changed then, the click would have nothing to land on.
function afterAnyClick(act) {
  if (isButtonDown) addEventListener("mouseup", () => setTimeout(act), { once: true });
  else act();
}

export function Filters({ query, sources }) {
  const [draft, setDraft] = useState({});
  const visit = visitId();
  useLayoutEffect(() => setDraft({}), [visit]);
  const values = { ...query, ...draft };
  const edit = ({ target }) => setDraft({ ...draft, [target.name]: target.value });

  function apply(form) {
    if (visit !== visitId()) return; // the field was left for another view, by a link or by Back
    const given = new FormData(form);
    const changes = Object.fromEntries(NAMES.map((name) => [name, given.get(name) || null]));
    change(changes.row && !sources.length ? { ...changes, source: "" } : changes);
  }

  function onSubmit(event) {
    event.preventDefault();
    apply(event.currentTarget);
  }

  const onChange = ({ target: { form, type } }) => (type === "select-one" ? apply(form) : afterAnyClick(() => apply(form)));
  const field = (label, name, more) => html`<label>${label}<input type="number" name=${name} value=${values[name] ?? ""} ...${more} /></label>`;
  const select = (label, name, options) => html`<${Select} label=${label} name=${name} value=${values[name] ?? options[0][0]} options=${options} />`;
  const parts = Object.entries(PARTS).filter(([part]) => !(query.raw && part in RAW_PARTS));
  return html`
    <form class="toolbar filters" onInput=${edit} onChange=${onChange} onSubmit=${onSubmit}>
      ${field("Search", "search", { type: "search", maxlength: 1000 })}
      ${select("Within", "within", parts)}
      ${select("Tasks", "split", Object.entries(SPLITS))}
      ${sources.length > 0 && select("File", "source", [["", "All"], ...sources.map((name) => [name, name])])}
      ${select("Groups", "only", Object.entries(KINDS))}
      ${field("Step", "step", { min: 0 })}
      ${field("Row", "row", { min: 0 })}
      <div class="bounds">${field("Reward from", "min_reward", { step: "any" })}${field("to", "max_reward", { step: "any" })}</div>
      ${select("Order", "oldest_first", [["", "Newest first"], ["true", "Oldest first"]])}
      ${select("Text", "raw", [["", "As a chat"], ["1", "As the model saw it"]])}
      <button hidden>Apply</button>
    </form>
  `;
}
