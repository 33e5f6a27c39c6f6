// Finds out who is looking, and opens the operator's overview or a player's seat.

import { sentence } from "./dom.js";
import { openOverview } from "./overview.js";
import { openSeat } from "./seat.js";
import { Refusal, ask, forgetSecret, keepSecret, showLink } from "./server.js";

const entry = document.getElementById("entry");
let opened = false;

async function enter() {
  try {
    const role = await (await ask("role")).json();
    if (opened) return location.reload(); // This is another server, or another role.
    [opened, entry.hidden] = [true, true];
    (role === "operator" ? openOverview : openSeat)();
  } catch (error) {
    if (!(error instanceof Refusal)) return showLink("the server is gone");
    if (forgetSecret()) {
      // It may be that of an earlier server on this port, and this one may need none.
      document.getElementById("refusal").textContent = `${sentence(error.message)}.`;
      return enter();
    }
    showLink("the server needs a secret");
    entry.hidden = false;
    entry.secret.select();
  }
}

entry.addEventListener("submit", (event) => {
  event.preventDefault();
  keepSecret(entry.secret.value.trim());
  enter();
});

// A link has its secret in the fragment, which browsers do not send. It leaves the address bar too.
if (location.hash.length > 1) {
  keepSecret(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}
addEventListener("hashchange", () => location.reload());
addEventListener("refused", enter, { once: true });
enter();
