// One message of a conversation, as elements.

import { button, h, problem } from "./dom.js";
import { markdown } from "./markdown.js";
import { count, figure, percent, sentence } from "./words.js";

/**
 * @typedef {{prompt_tokens: number, cached_tokens: number, tokens: number, tokens_per_second: number | null}} Usage
 * @typedef {{said: {reasoning: string, text: string} | null, progress: number, usage: Usage, problem: string | null}} Reply
 * @typedef {{key: string, versions: string[], role: string, text: string, reasoning: string, files: string[], pictures: number,
 *   ending: string | null, error: string | null, usage: Usage | null}} Message
 * @typedef {object} Scene What a message's look depends on besides itself.
 * @property {number} place
 * @property {boolean} isLast
 * @property {boolean} isBusy
 * @property {boolean} isEdited
 * @property {Reply | null} reply The reply in progress, if this message is it.
 * @property {boolean} isOffline
 * @property {string[]} pictures
 */

const QUIET = { class: "quiet" };

/** @param {Message} message @param {Scene} scene */
export function messageElement(message, scene) {
  const isOwn = message.role === "user";
  const attributes = {
    class: isOwn ? "user" : "assistant",
    "data-key": `message ${scene.place}`,
    "data-place": scene.place,
    "aria-label": isOwn ? "You" : "Answer",
  };
  return h("article", attributes, isOwn ? question(message, scene) : answer(message, scene));
}

/** @param {Message} message @param {Scene} scene */
function question(message, scene) {
  const pages = message.pictures > scene.pictures.length ? [count(message.pictures, "picture")] : [];
  const chips = [...message.files, ...pages].map((name) => h("li", {}, name));
  const attached = [
    scene.pictures.map((src) => h("img", { src, alt: "An attached picture" })),
    chips.length > 0 && h("ul", { class: "chips" }, chips),
  ];
  if (scene.isEdited) return [attached, editor(message)];
  const isUnanswered = scene.isLast && !scene.isBusy;
  const footer = h(
    "footer",
    {},
    isUnanswered && h("span", { class: "mark" }, message.ending === "stopped" ? "Stopped" : "Not answered"),
    versions(message, scene),
    button("Copy", "copy", QUIET),
    !scene.isBusy && button("Edit", "edit", QUIET),
    isUnanswered && button("Try again", "regenerate", QUIET),
  );
  return [
    attached,
    message.text && h("div", { class: "text plain", tabindex: message.text.length > 500 && 0 }, message.text),
    footer,
    problem(sentence(message.error ?? "")),
  ];
}

/** @param {Message} message */
function editor(message) {
  const box = h("textarea", { name: "text", rows: 4, "aria-label": "Your message, edited" }, message.text);
  const actions = h(
    "div",
    { class: "actions end" },
    button("Cancel", "cancelEdit"),
    h("button", { class: "primary" }, "Send again"),
  );
  return h("form", { "data-action": "sendEdit" }, box, actions);
}

/** @param {Message} message @param {Scene} scene */
function answer(message, scene) {
  const { reasoning, text } = scene.reply?.said ?? message;
  const thinking = h(
    "details",
    { hidden: !reasoning },
    h("summary", {}, "Thinking"),
    h("div", { class: "plain" }, reasoning),
  );
  if (scene.reply)
    return [
      thinking,
      markdown(text),
      progress(scene.reply, scene.isOffline),
      problem(sentence(scene.reply.problem ?? "")),
    ];
  const footer = h(
    "footer",
    {},
    button("Copy", "copy", QUIET),
    !scene.isBusy && button("Regenerate", "regenerate", QUIET),
    !scene.isBusy && scene.isLast && message.ending && button("Continue", "goOn", QUIET),
    versions(message, scene),
    message.ending && h("span", { class: "mark" }, sentence(message.ending)),
    message.usage && h("span", { class: "usage" }, pace(message.usage)),
  );
  return [thinking, markdown(text), footer, problem(sentence(message.error ?? ""))];
}

/** @param {Usage} usage */
function pace({ tokens, tokens_per_second: rate }) {
  return count(tokens, "token") + (rate ? `, ${rate.toPrecision(rate < 100 ? 2 : 4)} a second` : "");
}

/** @param {Reply} reply @param {boolean} isOffline */
function progress({ said, progress, usage }, isOffline) {
  const line = (/** @type {string} */ text) => h("footer", {}, h("span", { class: "activity" }, text));
  if (isOffline) return line("Waiting for the server…");
  if (usage.tokens > 0) return line(`${said?.text ? "Answering" : "Thinking"}… ${pace(usage)}`);
  const fresh = figure(usage.prompt_tokens - usage.cached_tokens);
  return [
    line(`Reading ${fresh} new tokens… ${percent(progress)}`),
    h("progress", { value: progress, "aria-label": "Reading the conversation" }),
  ];
}

/** @param {Message} message @param {Scene} scene */
function versions({ key, versions }, { isBusy }) {
  const place = versions.indexOf(key);
  /** @type {(label: string, name: string, other?: string) => HTMLElement} */
  const step = (label, name, other) =>
    button(label, "choose", {
      ...QUIET,
      "aria-label": name,
      "data-version": other,
      "data-repeats": true,
      "aria-disabled": String(isBusy || !other),
    });
  return (
    versions.length > 1 && [
      step("‹", "Earlier version", versions[place - 1]),
      h("span", {}, `${place + 1} of ${versions.length}`),
      step("›", "Later version", versions[place + 1]),
    ]
  );
}
