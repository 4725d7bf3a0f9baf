// A rollout's turns as a conversation. Prompts are stored as the model saw them, so their messages are found by the
// special tokens of the common chat templates. Any other prompt is shown whole. A response comes parsed, except in the
// files of the first release.

import { count, h } from "./dom.js";

// ChatML, Llama 3, Gemma, and Zephyr or Phi.
const OPENING =
  /<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*|<start_of_turn>(\w+)\n|<\|(system|user|assistant|tool)\|>\n/g;
const OTHER_SPECIAL_TOKENS = /^(<\|begin_of_text\|>|<bos>|<s>)|(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<\|end\|>|<\/s>)\n*$/g;
const BLOCK = /<(tool_call|tool_response|think)>([^]*?)(?:<\/\1>|$)/g;
const BLOCK_NAMES = { tool_call: "tool call", tool_response: "tool result", think: "thinking" };
const MAX_HIGHLIGHTS = 200;

function messagesOf(prompt) {
  const openings = [...prompt.matchAll(OPENING)];
  const messages = [{ role: "prompt", text: prompt.slice(0, openings[0]?.index) }];
  openings.forEach((opening, index) => {
    const text = prompt.slice(opening.index + opening[0].length, openings[index + 1]?.index);
    messages.push({ role: opening.slice(1).find(Boolean).replace("model", "assistant"), text });
  });
  return messages.map((each) => ({ ...each, text: each.text.replace(OTHER_SPECIAL_TOKENS, "") })).filter((each) => each.text.trim());
}

const pattern = (search) => new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");

function highlighted(text, search) {
  const pieces = search ? text.split(pattern(search)) : [text];
  const shown = pieces.slice(0, MAX_HIGHLIGHTS).map((piece, index) => (index % 2 ? h("mark", {}, piece) : piece));
  return [shown, pieces.slice(MAX_HIGHLIGHTS).join("")];
}

function withBlocks(text, search) {
  const parts = [];
  let done = 0;
  for (const block of text.matchAll(BLOCK)) {
    const label = h("b", {}, BLOCK_NAMES[block[1]]);
    parts.push(highlighted(text.slice(done, block.index), search));
    parts.push(h("span", { class: `block ${block[1]}` }, label, highlighted(block[2].trim(), search)));
    done = block.index + block[0].length;
  }
  return [parts, highlighted(text.slice(done), search)];
}

// A reply as the run parsed it, in the model's own format.
function withParts(turn, search) {
  const block = (name, text) => h("span", { class: `block ${name}` }, h("b", {}, BLOCK_NAMES[name]), highlighted(text, search));
  // The calls stay text: parsing them would round large numbers.
  const calls = turn.tool_calls && block("tool_call", turn.tool_calls.slice(1, -1));
  return [turn.reasoning_content && block("think", turn.reasoning_content), highlighted(turn.content, search), calls];
}

function message(role, text, { search, isRaw }, kind = "", turn = {}) {
  const shown = () => (typeof turn.content === "string" ? withParts(turn, search) : withBlocks(text, search));
  const content = !text ? h("em", {}, "nothing") : isRaw || role === "system" ? highlighted(text, search) : shown();
  return h("div", { class: `message ${kind}` }, role && h("span", { class: "role" }, role), h("div", { class: "text" }, content));
}

// Messages before the last one are collapsed, unless they are new in this turn or match the search.
export function promptOf(turn, options) {
  if (options.isRaw) return message("prompt", turn.prompt, options);
  const messages = messagesOf(turn.prompt);
  const earlier = turn.continues ? [] : messages.splice(0, Math.max(0, messages.length - 1));
  const drawn = (some) => some.map(({ role, text }) => message(role, text, options));
  const open = Boolean(options.search) && earlier.some(({ text }) => pattern(options.search).test(text));
  const folded = earlier.length > 0 && h("details", { open }, h("summary", {}, count(earlier.length, "earlier message")), drawn(earlier));
  return [folded, drawn(messages)];
}

export function turnsOf(turns, options, hasSharedStart) {
  const isLone = hasSharedStart && turns.length === 1;
  return turns.map((turn, index) => [
    !(hasSharedStart && index === 0) && promptOf(turn, options),
    message(isLone ? null : "model", turn.response, options, "sampled", turn),
    turn.finish_reason === "length" && h("span", { class: "tag" }, "cut off"),
  ]);
}
