// A turn: the reply, each call with its result, what was observed, and what the environment paid and told.
// `name` is unique on the page, so that what was unfolded can be remembered.

import { count, reward } from "../format.js";
import { html } from "../libraries.js";
import { Fold } from "../widgets.js";
import { hasMatch, Text } from "./text.js";

const SHORT_INFO = 200;
const REPLY_PARTS = { thinking: "thinking", content: "answers", result: "observations" };

const throughout = (part) => ({ thinking: part, content: part, result: part });

const Line = ({ label, kind = "", children }) => html`
  <div class="message ${kind}">${label && html`<span class="role">${label}</span>`}<div class="text">${children}</div></div>
`;

// `parts` says which part of the search's scope its thinking, its content and its calls' results are.
function Message({ message: { thinking, content, calls }, label, kind, parts, name, query }) {
  const text = (value, part) => html`<${Text} text=${value} part=${part} query=${query} />`;
  const call = ({ text: asked, result }) => html`
    <div class="call">
      <div class="block asked"><b>call</b>${text(asked, parts.content)}</div>
      ${result !== null && html`<div class="block result"><b>result</b>${text(result, parts.result)}</div>`}
    </div>
  `;
  return html`
    <${Line} label=${label} kind=${kind}>
      ${thinking && html`
        <${Fold} kind="thinking" name="${name}/thinking" summary="thinking, ${count(thinking.length, "character")}" startsOpen=${hasMatch([thinking], parts.thinking, query)}>
          ${text(thinking, parts.thinking)}
        <//>
      `}
      ${content && html`<div class="content">${text(content, parts.content)}</div>`}
      ${calls.map(call)}
      ${!thinking && !content && !calls.length && html`<em>nothing</em>`}
    <//>
  `;
}

// The messages before the last are folded, unless the search has found something in them.
export function Prompt({ messages, name, query }) {
  const drawn = messages.map(
    (message, index) => html`<${Message} message=${message} label=${message.role} parts=${throughout("prompts")} name="${name}/prompt/${index}" query=${query} />`,
  );
  const earlier = messages.slice(0, -1);
  const texts = earlier.flatMap(({ thinking, content, calls }) => [thinking, content, ...calls.flatMap((call) => [call.text, call.result])]);
  return html`
    ${earlier.length > 0 && html`
      <${Fold} name="${name}/prompt" summary=${count(earlier.length, "earlier message")} startsOpen=${hasMatch(texts, "prompts", query)}>${drawn.slice(0, -1)}<//>
    `}
    ${drawn.at(-1)}
  `;
}

function Info({ info, name, query }) {
  const entries = Object.values(info);
  if (!entries.length) return null;
  const drawn = entries.map((entry) => html`<span><${Text} text=${entry} part="details" query=${query} /></span>`);
  const isShort = entries.join("").length <= SHORT_INFO;
  const folded = html`<${Fold} name="${name}/info" summary=${Object.keys(info).join(", ")} startsOpen=${hasMatch(entries, "details", query)}>${drawn}<//>`;
  return html`<${Line} label="info" kind="info">${isShort ? drawn : folded}<//>`;
}

export function Turn({ turn, name, isFirst, isOnly, query }) {
  const isEpisode = !isOnly || turn.reward !== null || turn.observations.length > 0;
  const observation = (message, index) => {
    const label = { user: "observation", prompt: "observation", tool: "result" }[message.role] ?? message.role;
    return html`<${Message} message=${message} label=${label} kind="observation" parts=${throughout("observations")} name="${name}/${index}" query=${query} />`;
  };
  const label = (isEpisode || turn.prompt.length > 0) && "model";
  return html`
    <div class="turn">
      ${isEpisode && html`
        <h4>
          <b>Turn ${turn.number}</b>
          ${turn.reward !== null && html`<span>reward ${reward(turn.reward)}</span>`}
          ${!isFirst && turn.prompt.length > 0 && !query.raw && html`<span>in a new chat</span>`}
        </h4>
      `}
      <${Prompt} messages=${turn.prompt} name=${name} query=${query} />
      ${turn.reply
        ? html`<${Message} message=${turn.reply} label=${label} kind="sampled" parts=${REPLY_PARTS} name=${name} query=${query} />`
        : html`<${Line}><em>No answer was recorded.</em><//>`}
      ${turn.is_cut_off && html`<span class="tag">cut off</span>`}
      ${turn.observations.map(observation)}
      <${Info} info=${turn.info} name=${name} query=${query} />
    </div>
  `;
}
