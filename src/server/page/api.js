// Calls to the server, its key, and what the browser keeps.

import { byId, messageOf, say } from "./dom.js";
import { sentence } from "./words.js";

const UNREACHABLE = "The server does not answer. Check that millrace is running, and try again.";
/** A look at the server is cheap, so one that takes longer means that it has frozen. */
const LOOK_MILLISECONDS = 6000;

/** What `/status` said last. */
export const server = { model: "", effort: "max", demo: false, made_up: false, keeps_on_disk: false, streams: false };

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Drafts follow the server's rule: they outlast the tab only if conversations go to the disk. */
const storage = () => (server.keeps_on_disk ? localStorage : sessionStorage);

/** @type {(name: string, place?: () => Storage) => any} */
export function recall(name, place = storage) {
  try {
    return JSON.parse(place().getItem(`millrace ${name}`) ?? "null");
  } catch {
    return null;
  }
}

/** An empty value is forgotten. @type {(name: string, value: unknown, place?: () => Storage) => void} */
export function remember(name, value, place = storage) {
  try {
    place().removeItem(`millrace ${name}`);
    if (value) place().setItem(`millrace ${name}`, JSON.stringify(value));
  } catch {
    // With storage full or forbidden, the page goes on without a copy.
  }
}

/** @type {string} */
let key = recall("key", () => localStorage) ?? "";
/** @type {Promise<void> | null} */
let unlocking = null;
/** Ends the calls in flight when the server is found to have frozen. */
let lifeline = new AbortController();

export const hasKey = () => key !== "";

export function forgetKey() {
  remember("key", "", () => localStorage);
  location.reload();
}

export function giveUpCalls() {
  lifeline.abort();
  lifeline = new AbortController();
}

/** @type {(path: string, options: RequestInit, given: string) => Promise<Response>} */
function fetchWith(path, options, given) {
  const headers = given ? { authorization: `Bearer ${given}` } : undefined;
  return fetch(path, { cache: "no-store", ...options, headers }).catch(() => {
    throw new Refusal(0, UNREACHABLE);
  });
}

/** Asks for the key until the server takes it. */
function unlock() {
  const dialog = byId("lock");
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => unlocking && dialog.showModal();
    byId("lock-form").onsubmit = async (/** @type {Event} */ event) => {
      event.preventDefault();
      try {
        key = await checked(byId("key").value.trim());
      } catch (error) {
        return say(byId("lock-problem"), messageOf(error));
      }
      remember("key", key, () => localStorage);
      unlocking = null;
      dialog.close();
      resolve(undefined);
    };
  });
}

/** @param {string} typed */
async function checked(typed) {
  const odd = typed.match(/[^!-~]/u);
  if (odd)
    throw new Error(
      `This has ${odd[0].trim() ? `the character ${odd[0]}` : "a space"}, which no key has. Type the key itself, without quotes.`,
    );
  const response = await fetchWith("status", { signal: AbortSignal.timeout(LOOK_MILLISECONDS) }, typed);
  if (response.status === 401) throw new Error("That is not this server's key.");
  return typed;
}

/** @type {(path: string, options: () => RequestInit) => Promise<Response>} */
async function request(path, options) {
  const response = await fetchWith(path, options(), key);
  if (response.status === 401) {
    await (unlocking ??= unlock());
    return request(path, options);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  // Without a body of ours, the answer is a proxy's.
  if (!body?.error?.message) throw new Refusal(0, UNREACHABLE);
  throw new Refusal(
    response.status,
    sentence(
      body.error.message.replace(
        /^`messages\[0\]\.content\[\d+\]` (cannot be used: )?/,
        (/** @type {string} */ _, /** @type {string} */ cause) => (cause ? "" : "the file "),
      ),
    ),
  );
}

/** @param {Response} response @returns {Promise<any>} */
const jsonOf = (response) =>
  response.json().catch(() => {
    throw new Refusal(0, UNREACHABLE);
  });

/** For what is polled. @param {string} path */
export const look = (path) => request(path, () => ({ signal: AbortSignal.timeout(LOOK_MILLISECONDS) })).then(jsonOf);

/** @type {(path: string, query?: Record<string, string | number>) => Promise<Response>} */
export function getFile(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]));
  return request(`app/${path}?${search}`, () => ({ signal: lifeline.signal }));
}

/** @type {(path: string, query?: Record<string, string | number>) => Promise<any>} */
export const get = (path, query) => getFile(path, query).then(jsonOf);

/** @type {(path: string, fields?: object) => Promise<any>} */
export function post(path, fields = {}) {
  const body = fields instanceof FormData ? fields : JSON.stringify(fields);
  return request(`app/${path}`, () => ({ method: "POST", body, signal: lifeline.signal })).then(jsonOf);
}

/** @param {string} path */
export const remove = (path) =>
  request(`app/${path}`, () => ({ method: "DELETE", signal: lifeline.signal })).then(jsonOf);

/** Calls `work` again and again. A failure is left to the next call. @type {(milliseconds: number, work: () => Promise<unknown>) => Promise<void>} */
export async function repeat(milliseconds, work) {
  for (;;) {
    await work().catch((error) => error instanceof Refusal || reportError(error));
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

/** Only what is true of this server, as seen from this browser. */
export function privacy() {
  const isLocal = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(location.hostname);
  const way = location.protocol === "https:" ? "" : ", and crosses the network unencrypted";
  return [
    isLocal
      ? "Your text goes only to the machine that runs millrace."
      : `Your text goes to ${location.hostname}${way}.`,
    server.keeps_on_disk ? "Conversations are kept on its disk." : "Conversations are forgotten when it stops.",
    "Everyone who can use this server can read them.",
    server.streams ? "It downloads missing parts of the model, and their choice hints at your text." : "",
  ]
    .join(" ")
    .trim();
}
