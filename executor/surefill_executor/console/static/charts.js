import { $, render, createSvg } from "./dom.js";
import { formatTime, formatCount, formatDuration } from "./format.js";

const LEFT = 52, RIGHT = 8, TOP = 8, BOTTOM = 22;
const MAX_GAP_S = 15;

// Builds the axes for the `span` seconds before `end`. Returns the two scales and a render function.
function buildAxes(id, end, span, maxValue, formatLabel) {
  const { clientWidth: width, clientHeight: height } = $(id);
  const power = 10 ** Math.floor(Math.log10(maxValue / 4));
  const step = power * [1, 2, 5, 10].find((factor) => 4 * factor * power >= maxValue * 0.999);
  const stepCount = Math.ceil(maxValue / step);
  const x = (at) => LEFT + ((at - end + span) / span) * (width - LEFT - RIGHT);
  const y = (value) => height - BOTTOM - (value / (stepCount * step)) * (height - TOP - BOTTOM);
  const gridLines = Array.from({ length: stepCount + 1 }, (_, index) => index * step).map((value) => [
    createSvg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
    createSvg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, value ? formatLabel(value) : "0"),
  ]);
  const tickInterval = span / (width < 480 ? 2 : 4), timeLabels = [];
  for (let at = end - (end % tickInterval); at > end - span; at -= tickInterval) {
    if (x(at) < width - 28) {
      timeLabels.push(createSvg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, formatTime(at)));
    }
  }
  const renderChart = (name, marks) =>
    render(id, createSvg("svg", { width, height, role: "img", "aria-label": name },
      createSvg("g", {}, gridLines, timeLabels), marks));
  return { x, y, renderChart };
}

function renderThroughput(seconds, end, span) {
  const maxValue = Math.max(4, ...seconds.map((second) => second.settled + second.failed));
  const { x, y, renderChart } = buildAxes("throughput", end, span, maxValue, formatCount);
  const width = Math.max(1, (x(end) - x(end - 1)) * 0.74);
  const buildBar = (className, at, from, to) => {
    const height = Math.max(2, y(from) - y(to));
    return to > from && createSvg("rect", { class: className, x: x(at), y: y(from) - height, width, height, rx: 1 });
  };
  renderChart("Settlements a second", seconds.map(({ at, settled, failed }) =>
    createSvg("g", {},
      createSvg("title", {}, `${formatTime(at)} UTC: ${formatCount(settled)} settled, ${formatCount(failed)} not`),
      buildBar("good", at, 0, settled),
      buildBar("bad", at, settled, settled + failed))));
}

function renderLatency(seconds, end, span) {
  const secondsWithLatency = seconds.filter((second) => second.settled);
  const maxValue = Math.max(0.02, ...secondsWithLatency.map((second) => second.p99_s));
  const { x, y, renderChart } = buildAxes("latency", end, span, maxValue, formatDuration);
  // Each segment starts with a zero-length line, so that an isolated point renders as a dot.
  const buildPath = (field) => secondsWithLatency.map((second, index) => {
    const point = `${x(second.at + 0.5).toFixed(1)} ${y(second[field]).toFixed(1)}`;
    return index && second.at - secondsWithLatency[index - 1].at <= MAX_GAP_S ? `L${point}` : `M${point}h0`;
  }).join("");
  renderChart("Time to settle", [
    createSvg("path", { class: "violet", d: buildPath("p99_s") }),
    createSvg("path", { class: "info", d: buildPath("median_s") }),
  ]);
}

export function renderCharts(activity, span) {
  const end = Math.floor(activity.now), seconds = activity.seconds.filter((second) => second.at >= end - span);
  renderThroughput(seconds, end, span);
  renderLatency(seconds, end, span);
}
