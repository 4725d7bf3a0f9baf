// Text from a user or a model, with what the search has found marked. `part` names it as the search's scope does.

import { html } from "../libraries.js";

const MAX_PIECES = 200;

function pattern({ search, within }, part) {
  return search && (!within || within === part) && new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
}

export function hasMatch(texts, part, query) {
  const searched = pattern(query, part);
  return Boolean(searched) && texts.some((text) => searched.test(text ?? ""));
}

export function Text({ text, part, query }) {
  const searched = pattern(query, part);
  if (!searched) return text;
  const pieces = text.split(searched);
  return [...pieces.slice(0, MAX_PIECES).map((piece, index) => (index % 2 ? html`<mark>${piece}</mark>` : piece)), pieces.slice(MAX_PIECES).join("")];
}
