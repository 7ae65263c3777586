// Turns successive answers of /status into the figures that the charts show.

export const MAX_GAP_MS = 5000;
const RATE_READINGS = 3; // An engine's report can be a beat old, so a rate over one interval would jitter.

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const identity = (engine) => JSON.stringify([engine.model, engine.consumer, engine.pid, engine.replica]);

export class Meter {
  #readings = [];

  read({ engines, jobs }, time) {
    if (time - this.#readings.at(-1)?.time > MAX_GAP_MS) this.#readings = [];
    const before = this.#readings.at(-1)?.counters;
    const counters = new Map(engines.map((engine) => [identity(engine), engine.generated_tokens]));
    // An engine that is new, or whose counter fell, counts from here on.
    const gain = sum([...counters], ([name, value]) => Math.max(0, value - (before?.get(name) ?? value)));
    this.#readings = [...this.#readings, { time, counters, gain }].slice(-RATE_READINGS);
    const [oldest, ...since] = this.#readings;
    const capacity = sum(engines, (engine) => engine.kv_blocks_total);
    return {
      rate: since.length ? (1000 * sum(since, (reading) => reading.gain)) / (time - oldest.time) : null,
      batch: sum(engines, (engine) => engine.running),
      queue: sum(engines, (engine) => engine.waiting) + (jobs?.queued ?? 0),
      kv: capacity ? (100 * sum(engines, (engine) => engine.kv_blocks_used)) / capacity : null,
    };
  }
}
