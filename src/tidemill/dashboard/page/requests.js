// Asking the server.

import { useLayoutEffect, useRef, useState } from "./libraries.js";

const REFRESH_MS = 3000;

export async function fetchJson(path, query = {}) {
  const response = await fetch(`internal/${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The dashboard's command has stopped. Start it again, and this page goes on.");
  });
  if (response.ok) return response.json();
  throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
}

// The `answers` to these queries, or an `error`. They are asked for again every few seconds while the page is visible,
// or, given a `version`, when that changes. While they are the same, so is the object, and nothing is drawn again.
// Until changed queries are answered, the answers are those of the earlier ones, and `isCurrent` is false.
export function useAnswers(path, queries, version) {
  const key = JSON.stringify(queries);
  const [state, setState] = useState({});
  const latest = useRef();
  useLayoutEffect(() => {
    let timer;
    let asked = 0;
    async function ask() {
      clearTimeout(timer);
      const number = ++asked;
      const outcome = await Promise.all(queries.map((query) => fetchJson(path, query))).then(
        (answers) => ({ key, answers, error: null }),
        (error) => ({ error: error.message }),
      );
      if (number !== asked) return;
      const text = JSON.stringify(outcome);
      if (text !== latest.current) setState((before) => ({ ...before, ...outcome }));
      latest.current = text;
      if (version === undefined || outcome.error) timer = setTimeout(askIfVisible, REFRESH_MS);
    }
    const askIfVisible = () => document.hidden || ask();
    document.addEventListener("visibilitychange", askIfVisible);
    ask();
    return () => {
      asked++;
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", askIfVisible);
    };
  }, [path, key, version]);
  return { ...state, isCurrent: state.key === key };
}
