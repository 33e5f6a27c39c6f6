// CartPole. The track is 4.8 long, and the pole 1.

import { svg } from "../dom.js";
import { hasShape } from "./planes.js";

export function cartpole(turn) {
  if (!hasShape(turn, 4)) return;
  const [x, , angle] = turn.cells.map(Number);
  return {
    layout: "cartpole",
    figure: svg(
      "svg",
      { viewBox: "-2.7 -1.3 5.4 1.7", role: "img", "aria-label": "The cart and its pole" },
      svg("path.track", { d: "M-2.4 0.15H2.4" }),
      svg("rect.you", { x: x - 0.25, y: -0.1, width: 0.5, height: 0.25 }),
      svg("path.pole", { d: `M${x} 0l${Math.sin(angle)} ${-Math.cos(angle)}` }),
    ),
    buttons: [
      { name: "left", action: 0, key: "ArrowLeft" },
      { name: "right", action: 1, key: "ArrowRight" },
    ],
    steered: true,
    hint: "Keep the pole up. Push the cart with the arrow keys or the buttons.",
  };
}
