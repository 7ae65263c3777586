// Calls to the API, which lies beside the page under whatever prefix that has.

import { askForKey, currentKey } from "./key.js";

const GET_TIMEOUT_MS = 10_000;

export class Denied extends Error {}

export const urlOf = (path) => new URL(path, location.origin + location.pathname).href;

export async function getJson(path) {
  return (await call(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) })).json();
}

/** Yields an answer's events. An abort closes the connection, which cancels the request on the server. */
export async function* streamEvents(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const counted = { ...body, stream_options: { include_usage: true } };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(counted), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function call(path, options) {
  const key = currentKey();
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const authorization = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const headers = { ...options.headers, ...authorization };
  const response = await fetch(urlOf(path), { ...options, headers, cache: "no-store", redirect: "manual" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.type === "opaqueredirect") throw new Denied("The server redirects. Sign in to the app, then reload.");
  const body = await response.json().catch(() => null);
  const reason = body?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401 && key === currentKey()) askForKey(reason);
  throw [401, 403].includes(response.status) ? new Denied(reason) : new Error(reason);
}
