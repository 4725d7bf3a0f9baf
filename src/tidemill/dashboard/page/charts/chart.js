// A chart of some curves over steps, which the pointer and the keyboard can read alike.

import { number, whole } from "../format.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../libraries.js";
import { aimedAt, indexOfLeast } from "./aim.js";
import { drawPlot, hasDots } from "./plot.js";

const STRIDES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };
const SWITCHES = { ArrowUp: -1, ArrowDown: 1 };

const nearest = (steps, step) => indexOfLeast(steps.map((each) => Math.abs(each - step)));

function smoothed({ steps, values }, weight) {
  let [sum, norm] = [0, 0];
  return { steps, values: values.map((value) => (sum = sum * weight + value) / (norm = norm * weight + 1)) };
}

function seriesOf(curves, smoothing, isStacked) {
  let below = [];
  return curves.map(({ steps, values, means, ...curve }) => {
    const heights = isStacked ? (below = values.map((value, at) => value + (below[at] ?? 0))) : values;
    const points = { steps, values: heights };
    return { ...curve, points, trend: smoothing > 0 && !hasDots(points) && smoothed(means ?? points, smoothing) };
  });
}

function reading({ steps, values, caveats }, step) {
  const at = nearest(steps, step);
  return { value: number(values[at]) + (steps[at] === step ? "" : ` at ${whole(steps[at])}`), caveat: caveats?.[steps[at]] };
}

function Readout({ curves, step, chosen, isStacked }) {
  const entry = (curve) => {
    const { value, caveat } = reading(curve, step);
    const isChosen = curves.length > 1 && curve === chosen;
    return html`
      <span title=${curve.name} class=${isChosen ? "chosen" : null}>
        <i style=${{ background: curve.colour }} />${(isStacked || isChosen) && `${curve.name} `}${value}
        ${caveat && html`<em> (${caveat})</em>`}
      </span>
    `;
  };
  return html`<div class="readout"><span>step ${whole(step)}</span>${curves.map(entry)}</div>`;
}

// A curve has a name, a colour, steps and values, and perhaps the server's `means` and `caveats`. The chart is drawn
// again when `curves` is another list. Stacked curves have the same steps. `onOpen` gets a curve and a step.
export function Chart({ title, subtitle, curves, smoothing = 0, isStacked = false, onOpen }) {
  const series = useMemo(() => seriesOf(curves, smoothing, isStacked), [curves, smoothing]);
  const [canvas, plot] = [useRef(), useRef()];
  useLayoutEffect(() => (plot.current = drawPlot(canvas.current, series, isStacked)).remove, [series]);

  // What the pointer or the keys have chosen. It is a step, and no index, so that it stays as the curves grow.
  const [aim, setAim] = useState(null);
  const index = Math.min(aim?.index ?? 0, curves.length - 1);
  const { steps, values } = series[index].points;
  const at = aim ? nearest(steps, aim.step) : steps.length - 1;
  const { value, caveat } = reading(curves[index], steps[at]);

  const marker = useRef();
  useLayoutEffect(() => {
    // A new plot has its scales a microtask later.
    queueMicrotask(() => {
      if (!marker.current) return;
      const { x, y } = plot.current.place(steps[at], values[at]);
      Object.assign(marker.current.style, { left: `${x}px`, top: `${y}px` });
    });
  });

  function underPointer(event) {
    const box = canvas.current.getBoundingClientRect();
    return aimedAt({ x: event.clientX - box.left, y: event.clientY - box.top }, series, plot.current.place);
  }

  function onClick(event) {
    const clicked = underPointer(event);
    onOpen?.(curves[clicked.index], clicked.step);
  }

  function onKeyDown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in STRIDES) setAim({ index, step: steps[Math.max(0, Math.min(steps.length - 1, at + STRIDES[event.key]))] });
    else if (event.key in SWITCHES) setAim({ index: (index + SWITCHES[event.key] + curves.length) % curves.length, step: steps[at] });
    else if (event.key === "Enter") onOpen?.(curves[index], steps[at]);
    else return;
    event.preventDefault();
  }

  const lastStep = Math.max(...curves.map((curve) => curve.steps.at(-1)));
  return html`
    <figure class="card">
      <figcaption>${title}<small title=${subtitle}>${subtitle}</small></figcaption>
      <div
        class="plot ${onOpen ? "clickable" : ""}"
        tabindex="0"
        role="slider"
        aria-label=${title}
        aria-valuemin=${steps[0]}
        aria-valuemax=${steps.at(-1)}
        aria-valuenow=${steps[at]}
        aria-valuetext=${[curves[index].name, `step ${steps[at]}`, value, caveat].filter(Boolean).join(", ")}
        onPointerMove=${(event) => setAim(underPointer(event))}
        onPointerLeave=${(event) => event.currentTarget === document.activeElement || setAim(null)}
        onFocus=${() => setAim({ index, step: steps[at] })}
        onBlur=${() => setAim(null)}
        onClick=${onClick}
        onKeyDown=${onKeyDown}
      >
        <div class="canvas" ref=${canvas} />
        ${aim && html`<i class="marker" ref=${marker} style=${{ background: curves[index].colour }} />`}
      </div>
      <${Readout} curves=${curves} step=${aim ? steps[at] : lastStep} chosen=${aim && curves[index]} isStacked=${isStacked} />
      ${curves.some((curve) => Object.keys(curve.caveats ?? {}).length) && html`<p class="caveats">A ringed point leaves out some tasks.</p>`}
    </figure>
  `;
}
