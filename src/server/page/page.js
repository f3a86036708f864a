"use strict";

// Text from the model, the user and the server goes in through textContent only.

/** Rates are taken over this many looks at the status, a second apart. */
const WINDOW = 6;

/** @typedef {{role: string, content: string, reasoning_content?: string}} Message */

/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);

/** @type {Message[]} It outlives a reload, but not the tab. */
let messages = JSON.parse(sessionStorage.getItem("messages") ?? "[]");
/** @type {AbortController | null} */
let running = null;
/** @type {any[]} */
let looks = [];

/** @type {(parent: Element, tag: string, className?: string, text?: string) => any} */
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function keep() {
  try {
    sessionStorage.setItem("messages", JSON.stringify(messages));
  } catch {
    // Past the browser's quota the chat goes on, without a copy.
  }
}

/** @type {(path: string, options?: RequestInit) => Promise<Response>} */
async function call(path, options = {}) {
  const headers = { "content-type": "application/json", authorization: `Bearer ${byId("key").value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("locked").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** @param {Message} message */
function show(message) {
  byId("empty").hidden = true;
  const article = add(byId("messages"), "article", message.role);
  const thinking = add(article, "details");
  add(thinking, "summary", "", "Thinking");
  const reasoning = add(thinking, "div", "text");
  const content = add(article, "div", "text content");
  const update = () => {
    const log = byId("messages");
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 120;
    thinking.hidden = !message.reasoning_content;
    reasoning.textContent = message.reasoning_content ?? "";
    content.textContent = message.content;
    if (follows) log.scrollTop = log.scrollHeight;
  };
  update();
  return { article, update };
}

/** @param {Response} response */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (text + value).split("\n\n");
    text = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** @param {AbortSignal} signal */
async function answer(signal) {
  const request = { messages, reasoning_effort: byId("effort").value, stream: true, stream_options: { include_usage: true } };
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const { article, update } = show(reply);
  const bar = add(article, "progress");
  const note = add(article, "small", "", "Waiting…");
  article.scrollIntoView();
  let ending = "";
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
    for await (const { choices, usage, prompt_progress: prompt } of chunksOf(response)) {
      const delta = choices[0]?.delta ?? {};
      reply.content += delta.content ?? "";
      reply.reasoning_content += delta.reasoning_content ?? "";
      if (choices[0]?.finish_reason === "length") ending = "Cut off at the token limit. ";
      if (usage) {
        const cached = usage.prompt_tokens_details.cached_tokens;
        note.textContent = `${ending}${usage.completion_tokens} tokens after a prompt of ${usage.prompt_tokens} (${cached} cached)`;
      } else if (reply.content || reply.reasoning_content) {
        bar.hidden = true;
        note.textContent = reply.content ? "Answering…" : "Thinking…";
      } else if (prompt) {
        Object.assign(bar, { max: prompt.total, value: prompt.processed });
        note.textContent = `Reading the prompt: ${prompt.processed} of ${prompt.total} tokens`;
      }
      update();
    }
  } catch (error) {
    note.textContent = signal.aborted ? "Stopped." : error.message;
    note.className = signal.aborted ? "" : "problem";
  }
  bar.hidden = true;
  if (reply.content || reply.reasoning_content) messages.push(reply);
}

/** @param {Event} event */
async function send(event) {
  event.preventDefault();
  const content = byId("text").value;
  if (running || !content.trim()) return;
  byId("text").value = "";
  messages.push({ role: "user", content });
  show(messages.at(-1));
  keep();
  const setBusy = (/** @type {boolean} */ busy) => {
    running = busy ? new AbortController() : null;
    byId("stop").hidden = !busy;
    byId("send").hidden = byId("reset").disabled = busy;
  };
  setBusy(true);
  await answer(running.signal);
  setBusy(false);
  keep();
}

/** @param {number} bytes */
const perSecond = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB/s` : `${(bytes / 1e9).toFixed(2)} GB/s`);

/** @param {any} now */
function showStatus(now) {
  if (looks.length === 0 && messages.length === 0) byId("effort").value = now.effort;
  looks = [...looks.filter((look) => look.rows <= now.rows).slice(1 - WINDOW), now];
  const then = looks[0];
  const seconds = Math.max(now.time - then.time, 1) / 1000;
  const hits = now.expert_hits - then.expert_hits;
  const chosen = hits + now.expert_reads - then.expert_reads;
  byId("model").textContent = now.model;
  byId("made-up").hidden = !now.made_up;
  byId("demo").hidden = !now.demo;
  byId("rate").textContent = ((now.generated_tokens - then.generated_tokens) / seconds).toFixed(2);
  if (chosen > 0) byId("hits").textContent = `${Math.round((100 * hits) / chosen)} %`;
  byId("load").textContent = `${now.active}, ${now.waiting}`;
  byId("drives").replaceChildren();
  now.drives.forEach((/** @type {any} */ drive, /** @type {number} */ index) => {
    const rate = perSecond((drive.bytes - (then.drives[index]?.bytes ?? drive.bytes)) / seconds);
    add(byId("drives"), "dt", "", drive.path);
    add(byId("drives"), "dd", drive.faults ? "problem" : "", drive.faults ? `${rate}, ${drive.faults} faults` : rate);
  });
}

async function watch() {
  try {
    showStatus({ ...(await (await call("status")).json()), time: performance.now() });
    byId("offline").hidden = true;
  } catch (error) {
    // A refusal is an answer; only a failed fetch is a TypeError.
    byId("offline").hidden = !(error instanceof TypeError);
  }
  setTimeout(watch, 1000);
}

byId("ask").addEventListener("submit", send);
byId("text").addEventListener("keydown", (/** @type {KeyboardEvent} */ event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
byId("stop").addEventListener("click", () => running?.abort());
byId("reset").addEventListener("click", () => {
  messages = [];
  keep();
  byId("messages").replaceChildren(Object.assign(byId("empty"), { hidden: false }));
});
messages.forEach(show);
watch();
