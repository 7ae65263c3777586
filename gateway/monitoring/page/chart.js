// One figure and its last minute. Its line breaks where nothing was measured.

import { byId, figure } from "./dom.js";
import { MAX_GAP_MS } from "./meter.js";

const SPAN_MS = 60_000;
const FIRST_SPAN_MS = 15_000; // so that a fresh page's line is more than a speck

export class Chart {
  #node = byId("chart").content.firstElementChild.cloneNode(true);
  #points = [];
  #name;
  #format;

  constructor(name, format = figure) {
    this.#name = this.#part(".name").textContent = name;
    this.#format = format;
    byId("charts").append(this.#node);
  }

  /** `value` is null when it is not known. */
  add(time, value) {
    this.#points = [...this.#points.filter((point) => time - point.time <= SPAN_MS), { time, value }];
    const peak = Math.max(0, ...this.#points.map((point) => point.value));
    const span = Math.max(time - this.#points[0].time, FIRST_SPAN_MS);
    const x = (point) => (100 - (100 * (time - point.time)) / span).toFixed(2);
    const y = (point) => (100 - (95 * point.value) / Math.max(peak, 4)).toFixed(2);
    const line = (run) => `M${run.map((point) => `${x(point)},${y(point)}`).join("L")}h0`;
    const runs = this.#runs();
    this.#part(".line").setAttribute("d", runs.map(line).join(""));
    this.#part(".area").setAttribute("d", runs.map((run) => `${line(run)}V100H${x(run[0])}Z`).join(""));
    this.#part(".value").textContent = value === null ? "–" : this.#format(value);
    this.#part(".scale").textContent = peak ? `peak ${this.#format(peak)}` : "";
    this.#part("svg").ariaLabel = `${this.#name} over the last minute`;
  }

  #runs() {
    const runs = [];
    this.#points.forEach((point, index) => {
      if (point.value === null) return;
      const before = this.#points[index - 1];
      if (!before || before.value === null || point.time - before.time > MAX_GAP_MS) runs.push([]);
      runs.at(-1).push(point);
    });
    return runs;
  }

  #part(selector) {
    return this.#node.querySelector(selector);
  }
}
