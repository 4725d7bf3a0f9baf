// The groups that match a query, a page at a time. The list stays as it is when the run goes on.

import { count, whole } from "../format.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../libraries.js";
import { fetchJson } from "../requests.js";
import { recall, remember } from "../visits.js";
import { Note, Problem } from "../widgets.js";
import { Group } from "./group.js";

const PAGE_GROUPS = 10;

// Searches until it has the `wanted` number of groups. `start` is the cursor to begin at.
function useSearch(run, query, start, wanted) {
  const [found, setFound] = useState({ groups: [], unreadable: [], cursor: start });
  const isSearching = Boolean(found.cursor) && !found.error && found.groups.length < wanted;
  useLayoutEffect(() => {
    if (!isSearching) return;
    fetchJson("groups", { run: run.name, ...query, ...found.cursor }).then(
      (page) => setFound({ groups: [...found.groups, ...page.groups], unreadable: [...found.unreadable, ...page.unreadable], cursor: page.next }),
      (error) => setFound({ ...found, error: error.message }),
    );
  }, [found, isSearching]);
  const groups = useMemo(() => found.groups.slice(0, wanted), [found.groups, wanted]);
  const hasMore = Boolean(found.cursor) || found.groups.length > wanted;
  return { ...found, groups, hasMore, isSearching, retry: () => setFound({ ...found, error: null }) };
}

// Long episodes are slow to draw, so a group is drawn again only for its links' sake.
const ListedGroup = ({ group, query }) => useMemo(() => html`<${Group} group=${group} query=${query} />`, [location.hash]);

function Results({ run, query }) {
  const [wanted, setWanted] = useState(recall("wanted groups") ?? PAGE_GROUPS);
  const { groups, unreadable, cursor, error, hasMore, isSearching, retry } = useSearch(run, query, recall("first group") ?? {}, wanted);

  const [list, firstNew] = [useRef(), useRef()];
  useLayoutEffect(() => {
    // Back must find the same groups, though the run has added steps.
    if (groups.length) remember("first group", { at_step: groups[0].step });
    const card = list.current.children[firstNew.current];
    if (!card) return;
    firstNew.current = undefined;
    if (document.activeElement.matches("body, .more button")) card.focus({ preventScroll: true });
  }, [groups]);

  function more() {
    if (error) return retry();
    firstNew.current = groups.length;
    setWanted(remember("wanted groups", groups.length + PAGE_GROUPS));
  }

  const searching = `Searching${cursor?.at_step === undefined ? "" : `, at step ${whole(cursor.at_step)}`}…`;
  return html`
    <div>${unreadable.map((name) => html`<${Problem} text="${name} is damaged, and is left out." />`)}</div>
    <div ref=${list}>${groups.map((group) => html`<${ListedGroup} key=${group.task} group=${group} query=${query} />`)}</div>
    <div class="more">
      <${Problem} text=${error} />
      ${hasMore
        ? html`<button aria-disabled=${isSearching} onClick=${() => isSearching || more()}>${isSearching ? searching : error ? "Try again" : "More"}</button>`
        : html`<${Note}>${groups.length ? `That is all: ${count(groups.length, "group")}.` : "No group matches."}<//>`}
    </div>
  `;
}

export function GroupList({ run, query }) {
  const [listedAt, setListedAt] = useState(() => recall("listed at") ?? remember("listed at", run.step));
  const list = useRef();

  function showLatest() {
    remember("first group", null);
    setListedAt(remember("listed at", run.step));
    list.current.focus({ preventScroll: true });
  }

  return html`
    <div class="latest">
      ${run.step !== listedAt && html`<button onClick=${showLatest}>The run is now at step ${whole(run.step)}. Show the latest</button>`}
    </div>
    <div tabindex="-1" ref=${list}><${Results} key=${listedAt} run=${run} query=${query} /></div>
  `;
}
