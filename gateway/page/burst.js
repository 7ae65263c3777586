// 32 requests at once. They travel in one call, because a browser opens only six connections to a host.

import { streamEvents } from "./api.js";
import { byId, count, element, figure } from "./dom.js";
import { chosenModel } from "./settings.js";

const MAX_TOKENS = 96;
const SHOWN_CHARACTERS = 80;
const PROMPTS = `rivers mills bridges canals clocks maps bread tea glass paper bees owls whales oaks moss tides
  comets glaciers volcanoes deserts violins chess kites bicycles trains ships harbours libraries gardens wool salt rain`
  .split(/\s+/)
  .map((topic) => `The story of ${topic}`);

const button = byId("burst");
const summary = byId("burst-summary");

let running = null; // the open call's AbortController

class Lane {
  #text = element("span", "");
  #bar = Object.assign(element("progress", ""), { max: MAX_TOKENS, value: 0 });
  node = element("li", "", element("p", "", this.#text), this.#bar);

  constructor(prompt) {
    this.#text.textContent = this.#bar.ariaLabel = prompt;
  }

  /** An event may hold several tokens, so a bar can lag until its answer ends. */
  add({ text, finish_reason }) {
    this.#text.textContent = [...(this.#text.textContent + text)].slice(-SHOWN_CHARACTERS).join("");
    this.#bar.value = finish_reason ? MAX_TOKENS : this.#bar.value + 1;
    this.node.className = finish_reason ? "started" : "started running";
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
