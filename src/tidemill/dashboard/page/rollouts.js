// The rollout browser: groups with their rollouts side by side, filters, and one task followed through training.

import { chart } from "./chart.js";
import { promptOf, turnsOf } from "./conversation.js";
import { count, h, note, number, show } from "./dom.js";
import { fetchJson, freshLink, link, state } from "./state.js";

const PAGE_GROUPS = 10;
const FOLLOWED_GROUPS = 60;
const FILTERS = ["search", "split", "source", "only", "step", "row", "min_reward", "max_reward", "oldest_first"];
const SPLITS = { train: "Training", eval: "Held out", sampled: "Held out, sampled" };
const KINDS = {
  "": "All",
  spread: "With spread",
  no_spread: "Without spread",
  cut_off: "Cut off",
  tool_call: "With a tool call",
  error: "With an error",
};

export const followLink = ({ split, source, row }) => freshLink({ tab: "Rollouts", split, source, row, oldest_first: true });

// A group's `runs` are its rollouts.
function meanReward(group) {
  const rewards = group.runs.map((rollout) => rollout.reward).filter(Number.isFinite);
  return rewards.reduce((sum, each) => sum + each, 0) / rewards.length;
}

function rolloutCard(rollout, options, hasSharedStart) {
  const { advantage } = rollout;
  const facts = [
    h("b", {}, `reward ${number(rollout.reward)}`),
    Number.isFinite(advantage) && h("span", { class: "advantage" }, `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
    h("span", {}, count(rollout.tokens, "token")),
    rollout.ending && h("span", {}, rollout.ending),
  ];
  return h(
    "article",
    { class: `rollout ${advantage > 0 ? "better" : advantage < 0 ? "worse" : ""}` },
    h("header", {}, facts),
    turnsOf(rollout.turns, options, hasSharedStart),
    rollout.error && h("pre", { class: "error" }, rollout.error),
  );
}

function groupCard(group, options) {
  const [first] = group.runs[0].turns;
  const hasSharedStart = group.runs.every((rollout) => rollout.turns[0].prompt === first.prompt);
  const isLong = group.runs.some((rollout) => rollout.turns.length > 1 || rollout.tokens > 60 || rollout.error);
  const bestFirst = group.runs.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  return h(
    "section",
    { class: "card group" },
    h(
      "header",
      {},
      h("b", {}, `Step ${group.step.toLocaleString("en")}`),
      h("span", {}, `${group.source} row ${group.row}`),
      h("span", {}, `mean reward ${number(meanReward(group))}`),
      h("a", { href: followLink(group) }, "Follow this task"),
    ),
    hasSharedStart && promptOf(first, options),
    h("div", { class: `rollouts ${isLong ? "long" : ""}` }, bestFirst.map((rollout) => rolloutCard(rollout, options, hasSharedStart))),
  );
}

function filterForm(query, sources, isRaw) {
  const labelled = (text, field) => h("label", {}, text, field);
  const input = (name, more) => h("input", { name, type: "number", value: query[name] ?? "", ...more });
  const select = (name, options) =>
    h("select", { name }, Object.entries(options).map(([value, text]) => h("option", { value, selected: value === query[name] }, text)));
  const apply = (event) => {
    event.preventDefault();
    const given = new FormData(event.currentTarget);
    const changes = Object.fromEntries([...FILTERS, "raw"].map((name) => [name, given.get(name) || null]));
    location.hash = link(changes.row && !sources.length ? { ...changes, source: "" } : changes);
  };
  return h(
    "form",
    { class: "toolbar filters", onchange: apply, onsubmit: apply },
    labelled("Search", input("search", { type: "search", placeholder: "Prompts and answers", maxlength: 1000 })),
    labelled("Tasks", select("split", SPLITS)),
    sources.length > 0 && labelled("File", select("source", { "": "All", ...Object.fromEntries(sources.map((name) => [name, name])) })),
    labelled("Groups", select("only", KINDS)),
    labelled("Step", input("step", { min: 0 })),
    labelled("Row", input("row", { min: 0 })),
    labelled("Reward from", input("min_reward", { step: "any" })),
    labelled("to", input("max_reward", { step: "any" })),
    labelled("Order", select("oldest_first", { "": "Newest first", true: "Oldest first" })),
    labelled("Text", h("select", { name: "raw" }, h("option", { value: "" }, "As a chat"), h("option", { value: "1", selected: isRaw }, "As the model saw it"))),
  );
}

export function rollouts(element, [run]) {
  const query = Object.fromEntries([...state()].filter(([name]) => FILTERS.includes(name)));
  const options = { search: query.search ?? "", isRaw: state().has("raw") };
  const isFollowing = "row" in query && "source" in query;
  const [newStep, history, list, footer] = [h("div"), h("div"), h("div"), h("div", { class: "more" })];
  show(element, filterForm(query, run.sources, options.isRaw), newStep, history, list, footer);
  const rewards = new Map();
  let [cursor, shown, hasStarted] = [{}, 0, false];

  function add(page) {
    list.append(...page.unreadable.map((name) => h("p", { class: "error" }, `${name} is damaged, and is left out.`)));
    for (const group of page.groups) {
      list.append(groupCard(group, options));
      if (Number.isFinite(meanReward(group))) rewards.set(group.step, meanReward(group));
    }
    if (isFollowing && rewards.size > 1) {
      const steps = [...rewards.keys()].sort((a, b) => a - b);
      const series = { ...run, steps, values: steps.map((step) => rewards.get(step)) };
      show(history, chart("This task's mean reward", [series], { width: 1100 }));
    }
  }

  async function more() {
    const enough = shown + (isFollowing ? FOLLOWED_GROUPS : PAGE_GROUPS);
    try {
      while (cursor && shown < enough && element.isConnected) {
        show(footer, note("at_step" in cursor ? `Searching, at step ${cursor.at_step.toLocaleString("en")}…` : "Searching…"));
        const page = await fetchJson("groups", { run: run.name, ...query, ...cursor });
        add(page);
        [cursor, shown] = [page.next, shown + page.groups.length];
      }
      show(footer, cursor ? h("button", { onclick: more }, "More") : note(shown ? `That is all: ${count(shown, "group")}.` : "No group matches."));
    } catch (error) {
      show(footer, h("p", { class: "error" }, error.message), h("button", { onclick: more }, "Try again"));
    }
  }

  // When a step ends, the list stays as it is, and a button offers the new rollouts.
  return ([now]) => {
    if (!hasStarted) more();
    hasStarted = true;
    const again = () => (location.hash = link({ seen: now.step }));
    if (now.step !== run.step) show(newStep, h("button", { onclick: again }, `The run is now at step ${now.step}. Show the latest`));
  };
}
