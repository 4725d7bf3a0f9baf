// The view's state is kept in the URL, so that a view can be linked to, reloaded and gone back to.

export const state = () => new URLSearchParams(location.hash.slice(1));

// A link to the present view with these changes. Null removes a setting, and a list gives it several values.
export function link(changes, from = state()) {
  for (const [name, value] of Object.entries(changes)) {
    from.delete(name);
    for (const each of [value].flat()) if (each !== null) from.append(name, each);
  }
  return `#${from}`;
}

// A link to a view that keeps only the choice of runs.
export const freshLink = (changes) =>
  link(changes, new URLSearchParams([...state()].filter(([name]) => name === "run" || name === "with")));

export async function fetchJson(path, query = {}) {
  const response = await fetch(`internal/${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The dashboard's command has stopped. Start it again, and this page goes on.");
  });
  if (response.ok) return response.json();
  throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
}

// Wraps a function that draws, so that what the user has selected or opened stays until the data changes.
export function whenChanged(draw) {
  let last;
  return (data) => {
    const now = JSON.stringify(data);
    if (now !== last) draw(data);
    last = now;
  };
}
