// Curves against steps.

import { html, range, rounded, short, svg } from "./dom.js";

const NEAR = 0.01; // Of a plot's height: about a line's width.
const DASH = 7;
const MOST_TICKS = 6;

/** Each line has a name, a colour's number, and [step, value] points. */
export function chart({ name, lines }, steps) {
  const values = lines.flatMap((line) => line.points.map(([, value]) => value));
  const legend = lines.map((line) => {
    const last = line.points.at(-1);
    return html(`li.colour${line.colour}`, {}, line.name, html("b", {}, last && number(last[1])));
  });
  return html(
    "figure.card.chart",
    { "data-name": name },
    html("figcaption", {}, html("h2", {}, name.replaceAll("_", " ")), html("ul.legend", {}, legend)),
    values.length ? plot(lines, values, steps) : html("p.empty", {}, "Nothing to draw yet"),
  );
}

function plot(lines, values, steps) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low || Math.abs(high) || 1) * 0.06;
  [low, high] = [low - margin, high + margin];
  const x = (step) => ((100 * step) / (steps || 1)).toFixed(2);
  const y = (value) => ((100 * (high - value)) / (high - low)).toFixed(2);
  const heights = ticks(low, high);
  const label = labeller(heights);
  const levels = heights.map((value) => [
    svg("line", { x2: "100%", y1: `${y(value)}%`, y2: `${y(value)}%` }),
    svg("text.level", { x: -8, y: `${y(value)}%` }, label(value)),
  ]);
  const marks = ticks(0, steps || 1)
    .filter(Number.isInteger)
    .map((step) => svg("text.mark", { x: `${x(step)}%`, y: "100%", dy: 18 }, short(step)));
  const curves = lines.map((line) => {
    const { colour, points } = line;
    const drawn = points.length === 1 ? [...points, ...points] : points;
    const course = drawn.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
    const alike = lines.filter((other) => coincide(line, other, (high - low) * NEAR));
    const below = alike.indexOf(line); // Its gaps let those show, a dash of each in turn.
    const dashes = below > 0 && `${DASH * (alike.length - below)} ${DASH * below}`;
    return svg(`polyline.colour${colour}`, { points: course, "stroke-dasharray": dashes });
  });
  const stretched = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, curves);
  const last = Math.max(...lines.map(({ points }) => points.at(-1)?.[0] ?? 0));
  const about = { role: "img", "aria-label": `Curves up to step ${last}` };
  return html("div.plot", {}, svg("svg", about, levels, marks, stretched));
}

/** Whether one line would hide most of the other, as those of seats with one reward do. */
function coincide({ points }, { points: others }, within) {
  const near = points.filter(([, value], n) => Math.abs(value - others[n]?.[1]) <= within);
  return near.length > points.length / 2;
}

/** As many round numbers in a range as fit. There are always two or more. */
function ticks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / MOST_TICKS));
  const count = (gap) => Math.floor(high / gap) - Math.ceil(low / gap) + 1;
  const gaps = [1, 2, 5, 10, 20].map((factor) => power * factor);
  const gap = gaps.find((each) => count(each) <= MOST_TICKS);
  return range(count(gap)).map((n) => (Math.ceil(low / gap) + n) * gap);
}

/** Writes ticks with the digits that it takes to tell them apart. */
function labeller(values) {
  const size = Math.max(...values.map(Math.abs));
  const digits = Math.ceil(Math.log10(size / (values[1] - values[0]))) + 2;
  const isPlain = size >= 1e-3 && size < 1e15;
  const notation = !isPlain ? "scientific" : size >= 1e4 ? "compact" : "standard";
  const options = { notation, maximumSignificantDigits: digits, signDisplay: "negative" };
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value ? format(value).replace("E", "e") : "0");
}

function number(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) return value.toExponential(1);
  return size >= 1e4 ? short(value) : rounded(size < 1 ? Number(value.toPrecision(3)) : value);
}
