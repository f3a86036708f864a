// What the machine is doing: memory, the cache, the queue and each drive.

import { forgetKey, hasKey, look, privacy, repeat, server } from "./api.js";
import { button, byId, delegate, h, patch, terms } from "./dom.js";
import { count, duration, figure, percent, size } from "./words.js";

/** A chart spans at least so many samples, so that the first few do not fill it. */
const FEWEST_SAMPLES = 60;
/** The present rate is the mean of so many, since a token may take longer than one. */
const RECENT_SAMPLES = 3;

/** @type {(title: string, ...children: import("./dom.js").Child[]) => HTMLElement} */
const card = (title, ...children) => h("div", { class: "card" }, h("h3", {}, title), children);

/** @type {(rates: number[], sampleSeconds: number, spell: (rate: number) => string) => import("./dom.js").Child} */
function chart(rates, sampleSeconds, spell) {
  const width = Math.max(rates.length, FEWEST_SAMPLES) - 1;
  const peak = Math.max(0, ...rates);
  const recent = rates.slice(-RECENT_SAMPLES);
  const now = recent.reduce((sum, rate) => sum + rate, 0) / Math.max(1, recent.length);
  const start = width + 1 - rates.length;
  const points = rates
    .map((rate, place) => `${start + place},${(98 - (95 * rate) / (peak || 1)).toFixed(1)}`)
    .join(" ");
  const summary = `${spell(now)} now, and ${spell(peak)} at the most`;
  const shapes = [h("polygon", { points: `${start},100 ${points} ${width},100` }), h("polyline", { points })];
  return [
    h("p", {}, summary),
    h(
      "svg",
      { class: "chart", viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      shapes,
    ),
    h(
      "div",
      { class: "axis faint" },
      h("span", {}, `${duration((width + 1) * sampleSeconds)} ago`),
      h("span", {}, "now"),
    ),
  ];
}

/** @param {any} machine */
function screen({
  memory,
  cache,
  interactive,
  bulk,
  drives,
  device,
  context,
  token_rates: tokenRates,
  sample_seconds: seconds,
}) {
  const queue = (/** @type {any} */ { active, waiting }) => `${figure(active)} running, ${figure(waiting)} waiting`;
  const chosen = cache.hits + cache.reads;
  const drive = (/** @type {any} */ { path, rates, bytes, faults }) =>
    card(
      `Drive ${path}`,
      chart(rates, seconds, (rate) => `${size(rate)}/s`),
      h(
        "p",
        { class: faults ? "problem" : "faint" },
        `${size(bytes)} read, with ${faults ? count(faults, "fault") : "no faults"}`,
      ),
    );
  const memoryTerms = [
    [
      "In use",
      `${memory.resident_bytes === null ? "Part" : size(memory.resident_bytes)} of ${size(memory.limit_bytes)}`,
    ],
    [
      "The model's trunk",
      size(memory.trunk_bytes) +
        (memory.streamed_bytes ? `, of which ${size(memory.streamed_bytes)} is read for each token` : ""),
    ],
    ...(memory.card_bytes ? [["On the card", `Up to ${size(memory.card_bytes)}`]] : []),
    ["Longest chat", count(context, "token")],
  ];
  const cacheTerms = [
    ["Room", size(cache.bytes)],
    ["Experts", `${figure(cache.experts)} of ${figure(cache.of_experts)}`],
    ["Found there", chosen ? `${percent(cache.hits / chosen)} of those needed` : "None was needed yet"],
  ];
  return [
    h(
      "div",
      { class: "cards" },
      card("Memory", terms(memoryTerms)),
      card("Cache of experts", terms(cacheTerms)),
      card(
        "Queue",
        terms([
          ["Chats", queue(interactive)],
          ["Jobs", queue(bulk)],
          ["Model", `${server.model} on ${device}`],
        ]),
      ),
    ),
    h(
      "div",
      { class: "cards" },
      card(
        "Tokens",
        chart(tokenRates, seconds, (rate) => `${rate.toFixed(1)} a second`),
      ),
      drives.map(drive),
    ),
  ];
}

export async function refreshMachine() {
  if (byId("machine").hidden) return;
  const machine = await look("app/machine").catch(() => null);
  const key = hasKey() && h("div", { class: "actions" }, button("Forget the key in this browser", "forgetKey"));
  const figures = machine ? screen(machine) : h("p", {}, "There are no figures while the server does not answer.");
  patch(
    byId("machine"),
    h("h2", { tabindex: -1 }, "Machine"),
    h("div", {}, figures),
    card("Privacy", h("p", {}, privacy()), key),
  );
}

export function startMachine() {
  delegate(byId("machine"), { forgetKey }, () => {});
  repeat(2000, refreshMachine);
}
