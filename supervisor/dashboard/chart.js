// SVG time-series charts.

import { createElement, tags } from "./dom.js";
import { formatCompactNumber, formatNumber, formatTime } from "./format.js";

const [WIDTH, HEIGHT] = [600, 100];

/** Returns an even number of the form {1, 2, 4, 6, 8} * 10^n that is at least `value`, so the middle label is an integer. */
function computeAxisMax(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10]
    .map((step) => step * unit)
    .find((axisMax) => axisMax >= value && axisMax % 2 === 0);
}

/**
 * Renders a stacked chart. `series` maps keys to labels. Each point has an `at` timestamp and a
 * value per key, and extends to the next point's `at`, or to `end` if it is the last.
 */
export function renderChart(points, series, { end, bars = false }) {
  const keys = Object.keys(series);
  const sumSeries = (point, seriesCount = keys.length) =>
    keys.slice(0, seriesCount).reduce((sum, key) => sum + point[key], 0);
  const times = [...points.map((point) => Date.parse(point.at)), Number(end)];
  const endTime = Math.max(...times);
  const startTime = Math.min(times[0], endTime - 60_000);
  const axisMax = computeAxisMax(Math.max(0, ...points.map((point) => sumSeries(point))));
  const scaleX = (index) =>
    (((index === points.length ? endTime : times[index]) - startTime) / (endTime - startTime)) *
    WIDTH;
  const scaleY = (value) => HEIGHT - (value / axisMax) * HEIGHT;
  const renderSeries = (key, level) => {
    const buildBarPath = (point, index) => {
      const [left, right] = [scaleX(index), scaleX(index + 1) - (bars ? 2 : 0)];
      return `M${left} ${scaleY(sumSeries(point, level))}V${scaleY(sumSeries(point, level + 1))}H${right}V${scaleY(sumSeries(point, level))}Z`;
    };
    return createElement(`path.series.${key}`, { d: points.map(buildBarPath).join("") });
  };
  const renderTooltip = (point, index) => {
    const values = keys.map((key) => `${formatNumber(point[key])} ${series[key]}`).join(", ");
    const [x, width] = [scaleX(index), Math.max(0, scaleX(index + 1) - scaleX(index))];
    const text = `${formatTime(point.at)}: ${values}${point.reason ? ` (${point.reason})` : ""}`;
    return tags.rect.tooltip({ x, width, y: 0, height: HEIGHT }, tags.title(text));
  };
  const grid = [0, 0.5, 1].map((fraction) =>
    tags.line({ x1: 0, x2: WIDTH, y1: fraction * HEIGHT, y2: fraction * HEIGHT }),
  );
  const label = `${Object.values(series).join(" and ")} since ${formatTime(startTime)}, up to ${formatNumber(axisMax)}`;
  const svgAttributes = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": label,
  };
  const axisLabels = [axisMax, axisMax / 2, 0].map((value) =>
    tags.span(formatCompactNumber(value)),
  );
  const legend = keys.map((key) => createElement(`span.legend.${key}`, series[key]));
  return tags.figure.chart(
    tags.div.values(axisLabels),
    tags.svg(svgAttributes, grid, keys.map(renderSeries), points.map(renderTooltip)),
    tags.figcaption(tags.span(formatTime(startTime)), tags.span(legend), tags.span("now")),
  );
}
