// Which point of which series the pointer is aimed at. Distances are in pixels.

const REACH = 5;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export const indexOfLeast = (values) => values.indexOf(Math.min(...values));

function distanceToSegment(point, from, to) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const share = clamp(((point.x - from.x) * dx + (point.y - from.y) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return Math.hypot(from.x + share * dx - point.x, from.y + share * dy - point.y);
}

const distanceToLine = (point, line) => Math.min(...line.map((each, at) => distanceToSegment(point, each, line[at + 1] ?? each)));

// Where several steps share a pixel, a dip is a thin spike, and the reader may aim at any part of it. So each point
// stands for the stem from its neighbours' level to itself.
function pointOn(line, pointer) {
  const gaps = line.map((each) => Math.abs(each.x - pointer.x));
  const reach = Math.max(REACH, Math.min(...gaps));
  const distances = line.map((each, at) => {
    if (gaps[at] > reach) return Infinity;
    const around = line.slice(Math.max(0, at - 2), at + 3).map(({ y }) => y).sort((a, b) => a - b);
    return distanceToSegment(pointer, each, { x: each.x, y: around[around.length >> 1] });
  });
  return indexOfLeast(distances);
}

// `place` gives a step's and a value's `x` and `y`. Returns the `index` of a series, and one of its steps.
export function aimedAt(pointer, series, place) {
  const placed = ({ steps, values }) => steps.map((step, at) => place(step, values[at]));
  const lines = series.map(({ points, trend }) => [points, trend].filter(Boolean).map(placed));
  const index = indexOfLeast(lines.map((its) => Math.min(...its.map((line) => distanceToLine(pointer, line)))));
  return { index, step: series[index].points.steps[pointOn(lines[index][0], pointer)] };
}
