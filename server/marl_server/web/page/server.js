// Talking to the server. The secret never travels in a URL.

const RETRY_MS = 1500;
const SILENCE_MS = 5000; // The server sends a heartbeat every second.

export class Refusal extends Error {}

export function keepSecret(secret) {
  sessionStorage.setItem("secret", secret);
}

/** Returns whether there was one. */
export function forgetSecret() {
  const had = sessionStorage.getItem("secret") !== null;
  sessionStorage.removeItem("secret");
  return had;
}

export async function ask(path, options = {}) {
  const headers = authorization() ? { Authorization: authorization() } : {};
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (!response.ok) throw new Refusal((await response.text()).trim());
  return response;
}

/**
 * Hands on each item of a stream, and opens it again if it breaks, until `signal` aborts.
 * `onBreak` gets the reason, also when the server falls silent. An item follows once it is back.
 * If the server no longer knows the secret, the window gets the event "refused".
 */
export function follow(path, { signal, onItem, onBreak }, isRetry = false) {
  if (signal.aborted) return;
  const socket = new WebSocket(new URL(`api/${path}`, location).href.replace("http", "ws"));
  const over = new AbortController();
  const listen = (target, event, handle) =>
    target.addEventListener(event, handle, { signal: over.signal });
  let latest; // The last item.
  let silent = false;
  let timer;

  function tellVisibility() {
    if (socket.readyState === WebSocket.OPEN) socket.send(document.hidden ? "hidden" : "shown");
  }

  function expectHeartbeat() {
    clearTimeout(timer);
    timer = setTimeout(() => {
      silent = true;
      tellVisibility(); // Only by sending does one learn that a connection is dead.
      onBreak?.("the server does not answer");
    }, SILENCE_MS);
  }

  function end() {
    clearTimeout(timer);
    over.abort();
    socket.close();
  }

  function lose(reason, status) {
    end();
    onBreak?.(reason);
    if (status === 401) dispatchEvent(new Event("refused"));
    else setTimeout(() => follow(path, { signal, onItem, onBreak }, true), RETRY_MS);
  }

  listen(socket, "open", () => {
    socket.send(authorization());
    tellVisibility();
  });
  listen(socket, "message", ({ data }) => {
    const { item, refusal, status } = JSON.parse(data);
    if (refusal) return lose(refusal, status);
    const isNews = item || (silent && latest);
    [latest, silent] = [item ?? latest, false];
    expectHeartbeat();
    if (isNews) onItem(latest);
  });
  listen(socket, "close", () => lose("the server is gone"));
  listen(document, "visibilitychange", tellVisibility);
  listen(signal, "abort", end);
  if (!isRetry) expectHeartbeat(); // A browser may itself hold a retry back for seconds.
}

/** Says in the header how the page stands with the server. */
export function showLink(text, live = false) {
  const link = document.getElementById("link");
  if (link.textContent !== text) link.textContent = text;
  link.classList.toggle("live", live);
}

function authorization() {
  const secret = sessionStorage.getItem("secret");
  if (secret && !/^[ -~]+$/.test(secret)) throw new Refusal("a secret is one line of ASCII");
  return secret ? `Bearer ${secret}` : "";
}
