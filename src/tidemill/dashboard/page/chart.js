// A chart of some series over steps. A series has a name, a colour, steps and values.

import { h, number, show, svg } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [190, 50, 14, 10, 22];
const MAX_DOTS = 16;

// Round values that span the range.
function ticks(low, high, smallestGap = 0) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = low ? [Math.min(0, 2 * low), Math.max(0, 2 * low)] : [0, 1];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 4));
  const gap = Math.max(smallestGap, unit * [1, 2, 5, 10].find((times) => (high - low) / (times * unit) <= 5));
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

function smoothed(values, weight) {
  let [sum, norm] = [0, 0];
  return values.map((value) => (sum = sum * weight + value) / (norm = norm * weight + 1));
}

const nearest = (steps, step) =>
  steps.reduce((best, each, index) => (Math.abs(each - step) < Math.abs(steps[best] - step) ? index : best), 0);

// With `stacked`, the series have the same steps, and are drawn as areas on top of each other.
export function chart(title, series, { subtitle, smoothing = 0, stacked = false, width = 360, onStep } = {}) {
  let below = series[0].values.map(() => 0);
  const heights = series.map(({ values }) => (stacked ? (below = values.map((each, at) => each + below[at])) : values));
  const [all, steps] = [heights.flat().filter(Number.isFinite), series.flatMap((each) => each.steps)];
  const [firstStep, lastStep] = [Math.min(...steps), Math.max(...steps)];
  const levels = ticks(stacked || !all.length ? 0 : Math.min(...all), all.length ? Math.max(...all) : 1);
  const x = (step) => LEFT + ((step - firstStep) / (lastStep - firstStep || 1)) * (width - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  const points = (steps, values) => steps.map((step, at) => `${x(step).toFixed(1)},${y(values[at]).toFixed(1)}`).join(" ");

  const marks = series.map(({ steps, colour }, index) => {
    const values = heights[index];
    if (stacked) {
      const outline = `${x(firstStep)},${y(0)} ${points(steps, values)} ${x(lastStep)},${y(0)}`;
      return svg("polygon", { points: outline, style: { fill: colour } });
    }
    const line = (kind, values) => svg("polyline", { class: kind, points: points(steps, values), style: { stroke: colour } });
    if (steps.length > MAX_DOTS) return [smoothing > 0 && line("raw", values), line("line", smoothed(values, smoothing))];
    const dot = (step, at) => svg("circle", { cx: x(step), cy: y(values[at]), r: 2.5, style: { fill: colour } });
    return [line("line", values), steps.map(dot)];
  });
  const axes = [
    levels.map((level) => [
      svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 6, y: y(level) + 3.5, "text-anchor": "end" }, number(level, 6)),
    ]),
    ticks(firstStep, lastStep, 1)
      .filter((step) => step >= firstStep && step <= lastStep)
      .map((step) => svg("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step, 6))),
  ];

  const cursor = svg("line", { class: "cursor", y1: TOP, y2: HEIGHT - BOTTOM, visibility: "hidden" });
  const readout = h("div", { class: "readout" });
  const read = (step) =>
    show(
      readout,
      h("span", {}, `step ${step.toLocaleString("en")}`),
      series.map(({ name, colour, steps, values }) => {
        const key = h("i", { style: { background: colour } });
        const at = nearest(steps, step);
        const elsewhere = steps[at] !== step && ` at ${steps[at].toLocaleString("en")}`;
        return h("span", { title: name }, key, stacked && `${name} `, number(values[at]), elsewhere);
      }),
    );
  const stepAt = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * width - LEFT) / (width - LEFT - RIGHT);
    return steps[nearest(steps, firstStep + share * (lastStep - firstStep))];
  };
  const picture = svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${HEIGHT}`,
      role: "img",
      "aria-label": title,
      class: onStep ? "clickable" : null,
      onpointermove: (event) => {
        const step = stepAt(event);
        for (const [name, value] of Object.entries({ x1: x(step), x2: x(step), visibility: "visible" })) cursor.setAttribute(name, value);
        read(step);
      },
      onpointerleave: () => {
        cursor.setAttribute("visibility", "hidden");
        read(lastStep);
      },
      onclick: (event) => onStep?.(stepAt(event)),
    },
    axes,
    marks.reverse(),
    cursor,
  );
  return h("figure", { class: "card" }, h("figcaption", {}, title, h("small", { title: subtitle }, subtitle)), picture, read(lastStep));
}
