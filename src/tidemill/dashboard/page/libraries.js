// The libraries that index.html loads. In `html`, a value becomes a text node or an attribute, and is never parsed.

export const { preact, uPlot } = globalThis;
export const { useEffect, useLayoutEffect, useMemo, useRef, useState } = globalThis.preactHooks;
export const html = globalThis.htm.bind(preact.h);
