// Talking to the server. The secret travels in a header, and never in a URL.

const RETRY_MS = 1500;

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
  const secret = sessionStorage.getItem("secret");
  if (secret && !/^[ -~]+$/.test(secret)) throw new Refusal("a secret is one line of ASCII");
  const headers = secret ? { Authorization: `Bearer ${secret}` } : {};
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (!response.ok) throw new Refusal((await response.text()).trim());
  return response;
}

/** Hands on each line of a stream, and opens it again if it breaks, until `signal` aborts. */
export async function follow(path, { onItem, onBreak, ...options }) {
  while (!options.signal.aborted) {
    let reason = "the server is gone";
    try {
      for await (const line of lines(await ask(path, options))) {
        if (!options.signal.aborted) onItem(JSON.parse(line));
      }
    } catch (error) {
      if (error instanceof Refusal) reason = error.message;
    }
    if (!options.signal.aborted) onBreak?.(reason);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** Says in the header how the page stands with the server. */
export function showLink(text, live = false) {
  const link = document.getElementById("link");
  if (link.textContent !== text) link.textContent = text;
  link.classList.toggle("live", live);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const parts = (rest + read.value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}
