// What a seat observes, for when there is no picture.

import { html, range } from "../dom.js";

const MOST_CELLS = 2048;

/** Each leaf has a path, and either a picture or its shape and cells in C order. */
export function observation(leaves) {
  return leaves.map(({ path, picture, shape, cells }) => [
    path && path !== "/observation" && html("h3", {}, path.slice(1)),
    picture ? html("img", { src: picture, alt: "What the seat sees" }) : numbers(shape, cells),
  ]);
}

function numbers(shape, sent) {
  const cells = [...sent.slice(0, MOST_CELLS)];
  const size = shape.reduce((a, b) => a * b, 1);
  if (size === cells.length && [2, 3].includes(shape.length)) return planes(shape, cells);
  const listed = cells.map((cell, n) => html("span", lit(cell), html("small", {}, n), cell));
  const rest = size > cells.length && html("small", {}, `and ${size - cells.length} more`);
  return html("div.cells", {}, listed, rest);
}

function planes([height, width, depth = 1], cells) {
  const cell = (value) => html("td", lit(value), value);
  const row = (y, z) => html("tr", {}, range(width).map((x) => cell(cells[(y * width + x) * depth + z])));
  const plane = (z) => html("table", {}, range(height).map((y) => row(y, z)));
  return html("div.planes", {}, range(depth).map(plane));
}

const lit = (cell) => ({ "data-zero": cell === "0" });
