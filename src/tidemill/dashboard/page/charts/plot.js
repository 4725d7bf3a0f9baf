// Draws series on a canvas, at the size of its element, so that labels are as large on a phone as anywhere.
//
// A series has a name, a colour, and its `points`: the `steps` and their `values`. It may have a smoother `trend` of the
// same form, and `caveats`, which are texts by step.

import { number } from "../format.js";
import { uPlot } from "../libraries.js";

const FONT = "11px system-ui, sans-serif";
const DIGIT_WIDTH = 7;
const MAX_DOTS = 16;
const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((times) => times * 10 ** power)).flat();

export const hasDots = (points) => points.steps.length <= MAX_DOTS;

// A canvas knows no CSS variables.
function resolve(element, colour, opacity = 1) {
  element.style.color = colour;
  return `color-mix(in srgb, ${getComputedStyle(element).color} ${100 * opacity}%, transparent)`;
}

function linesOf({ points, trend, caveats = {}, colour }, isStacked, paint) {
  const line = (data, style) => ({ data, style: { stroke: paint(colour), width: 1.8, spanGaps: true, points: { show: false }, ...style } });
  const dots = { show: hasDots(points), size: 6, fill: paint(colour) };
  if (isStacked) return [line(points, { width: 0, fill: paint(colour), points: { ...dots, show: points.steps.length === 1 } })];
  const lines = trend ? [line(trend), line(points, { stroke: paint(colour, 0.3), width: 1 })] : [line(points, { points: dots })];
  const ringed = { steps: points.steps, values: points.values.map((value, at) => (points.steps[at] in caveats ? value : null)) };
  const rings = { show: true, size: hasDots(points) ? 12 : 6, width: 1.5, stroke: paint("var(--bad)"), fill: "transparent" };
  return [line(ringed, { paths: () => null, points: rings }), ...lines];
}

function levels(low, high) {
  if (high - low <= 1e-9 * Math.abs(high)) return low ? [Math.min(0, 2 * low), Math.max(0, 2 * low)] : [0, 1];
  return uPlot.rangeNum(low, high, 0.05, true);
}

const widthOfLabels = (_, labels) => 10 + DIGIT_WIDTH * Math.max(4, ...(labels ?? []).map((label) => label.length));

function build(element, series, isStacked) {
  const paint = (colour, opacity) => resolve(element, colour, opacity);
  const lines = series.flatMap((each) => linesOf(each, isStacked, paint)).reverse();
  const axis = { font: FONT, stroke: paint("var(--faint)"), ticks: { show: false }, values: (_, ticks) => ticks.map((each) => number(each, 6)) };
  const options = {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [10, 20, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: (_, first, last) => (first < last ? [first, last] : [Math.max(0, first - 1), first + 1]) },
      y: { range: (_, low, high) => levels(isStacked ? 0 : low, high) },
    },
    axes: [
      { ...axis, size: 24, incrs: WHOLE_STEPS, grid: { show: false } },
      { ...axis, size: widthOfLabels, space: 28, grid: { stroke: paint("var(--line)"), width: 1 } },
    ],
    series: [{}, ...lines.map((line) => line.style)],
  };
  return new uPlot(options, uPlot.join(lines.map(({ data }) => [data.steps, data.values])), element);
}

// Returns `place`, which says where a point is in the element, and `remove`.
export function drawPlot(element, series, isStacked) {
  let plot = build(element, series, isStacked);
  const resizing = new ResizeObserver(() => {
    if (element.clientWidth !== plot.width) plot.setSize({ width: element.clientWidth, height: element.clientHeight });
  });
  resizing.observe(element);
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  scheme.onchange = () => {
    plot.destroy();
    plot = build(element, series, isStacked);
  };
  return {
    place: (step, value) => ({ x: plot.valToPos(step, "x", true) / uPlot.pxRatio, y: plot.valToPos(value, "y", true) / uPlot.pxRatio }),
    remove() {
      scheme.onchange = null;
      resizing.disconnect();
      plot.destroy();
    },
  };
}
