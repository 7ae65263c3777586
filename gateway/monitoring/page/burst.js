// 32 requests at once. They travel in one call, because a browser opens only six connections to a host.

import { streamEvents } from "./api.js";
import { byId, count, element, figure } from "./dom.js";
import { chosenModel } from "./settings.js";

const MAX_TOKENS = 96;
const PROMPTS = `Rivers Mills Bridges Canals Clocks Maps Ovens Lamps Mirrors Books Bees Owls Whales Oaks Ferns Tides
  Comets Glaciers Caves Deserts Violins Drums Kites Bicycles Trains Ships Ports Libraries Gardens Lakes Clouds Stars`
  .split(/\s+/)
  .map((topic) => `${topic} are`);

const button = byId("burst");
const summary = byId("burst-summary");

let running = null; // the open call's AbortController

class Lane {
  #text = element("p", "");
  #bar = Object.assign(element("progress", ""), { max: MAX_TOKENS, value: 0 });
  node = element("li", "", this.#text, this.#bar);

  constructor(prompt) {
    this.#text.textContent = this.#bar.ariaLabel = prompt;
  }

  /** An event may hold several tokens, so a bar can lag until its answer ends. */
  add({ text, finish_reason }) {
    this.#text.textContent = this.#text.title = this.#text.textContent + text;
    this.#bar.value = finish_reason ? MAX_TOKENS : this.#bar.value + 1;
    this.node.classList.toggle("running", !finish_reason);
  }
}

export function startBurst() {
  freshLanes();
  button.addEventListener("click", () => (running ? running.abort() : send()));
}

function freshLanes() {
  const lanes = PROMPTS.map((prompt) => new Lane(prompt));
  byId("lanes").replaceChildren(...lanes.map((lane) => lane.node));
  return lanes;
}

async function send() {
  const label = button.textContent;
  const lanes = freshLanes();
  const { signal } = (running = new AbortController());
  button.textContent = "Stop all";
  report(`${PROMPTS.length} requests are under way.`, false);
  try {
    report(await receive(lanes, signal), false);
  } catch (error) {
    report(signal.aborted ? "Stopped" : error.message, !signal.aborted);
  }
  for (const lane of lanes) lane.node.classList.remove("running");
  running = null;
  button.textContent = label;
}

async function receive(lanes, signal) {
  const body = { model: chosenModel(), prompt: PROMPTS, max_tokens: MAX_TOKENS, temperature: 0.7, stream: true };
  const start = performance.now();
  let tokens;
  for await (const { choices, usage } of streamEvents("v1/completions", body, signal)) {
    tokens = usage?.completion_tokens;
    for (const choice of choices) lanes[choice.index].add(choice);
  }
  const seconds = (performance.now() - start) / 1000;
  return `${lanes.length} answers · ${count(tokens, "token")} in ${figure(seconds, 1)} s · ${figure(tokens / seconds)} tokens/s`;
}

function report(text, isError) {
  summary.textContent = text;
  summary.classList.toggle("error", isError);
}
