// A task's rollouts side by side, the best first.

import { freshLink } from "../address.js";
import { count, reward, signed, taskName, whole } from "../format.js";
import { html, useLayoutEffect, useRef } from "../libraries.js";
import { recall, remember } from "../visits.js";
import { Note } from "../widgets.js";
import { Text } from "./text.js";
import { Prompt, Turn } from "./turn.js";

const SHORT_TOKENS = 60;
const MANY_TURNS = 8;

const Traceback = ({ text, query }) => text && html`<pre class="error"><${Text} text=${text} part="details" query=${query} /></pre>`;

// To where the reader left it, or else to the first thing that the search has found in it.
function scrollToPlace(pane, name) {
  const found = pane.querySelector("mark");
  const top = recall(name) ?? (found && found.offsetTop - pane.clientHeight / 3);
  if (top) pane.scrollTop = top;
}

function Rollout({ rollout, name, query }) {
  const { turns } = rollout;
  const advantage = rollout.reward === null ? null : rollout.advantage; // sft records a 1, which compares nothing
  const parts = Object.entries(rollout.reward_parts).map(([part, value]) => html`<span>${part} ${reward(value)}</span>`);
  const kind = advantage > 0 ? "better" : advantage < 0 ? "worse" : "";
  const isTall = turns.length >= MANY_TURNS;
  const pane = useRef();
  const place = () => scrollToPlace(pane.current, name);
  // Placing a tall card would lay it out, so that waits until it comes into sight.
  useLayoutEffect(() => void (isTall || place()), []);
  return html`
    <article class="rollout ${kind} ${isTall ? "tall" : ""}" oncontentvisibilityautostatechange=${({ skipped }) => skipped || place()}>
      <header>
        ${rollout.reward === null ? html`<span>no reward</span>` : html`<b>reward ${reward(rollout.reward)}</b>`}
        ${Number.isFinite(advantage) && html`<span class="advantage">advantage ${signed(advantage)}</span>`}
        <span>${count(rollout.tokens, "token")}</span>
        ${rollout.ending && html`<span>${rollout.ending}</span>`}
      </header>
      ${parts.length > 0 && html`<div class="parts">${parts}</div>`}
      <div class="turns" ref=${pane} onScroll=${({ target }) => remember(name, target.scrollTop)}>
        ${turns.map((turn, index) => html`<${Turn} turn=${turn} name="${name}/${index}" isFirst=${index === 0} isOnly=${turns.length === 1} query=${query} />`)}
        <${Traceback} text=${rollout.error} query=${query} />
      </div>
    </article>
  `;
}

// The server calls a group's rollouts its `runs`.
export function Group({ group, query = {} }) {
  const { runs: rollouts, split, source, row } = group;
  const rewards = rollouts.map((rollout) => rollout.reward).filter(Number.isFinite);
  const isLong = rollouts.some(({ turns, tokens, error }) => turns.length > 1 || turns[0].observations.length || tokens > SHORT_TOKENS || error);
  const bestFirst = rollouts.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  return html`
    <section class="card group" tabindex="-1">
      <header>
        <b>Step ${whole(group.step)}</b>
        <span>${taskName(group)}</span>
        ${rewards.length > 0 && html`<span>mean reward ${reward(rewards.reduce((sum, each) => sum + each) / rewards.length)}</span>`}
        ${group.outcome && html`<span class="error">${group.outcome}</span>`}
        <a href=${freshLink({ tab: "Rollouts", split, source, row, oldest_first: true })}>Follow this task</a>
      </header>
      <${Prompt} messages=${group.prompt} name=${group.task} query=${query} />
      <div class="rollouts ${isLong ? "long" : ""}">
        ${bestFirst.map((rollout) => html`<${Rollout} key=${rollout.run} rollout=${rollout} name="${group.task}/${rollout.run}" query=${query} />`)}
      </div>
      <${Traceback} text=${group.error} query=${query} />
      ${!rollouts.length && html`<${Note}>This run did not record the task's prompt or its answers.<//>`}
    </section>
  `;
}
