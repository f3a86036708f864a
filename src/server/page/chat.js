// The open conversation. The server holds it and answers it, and the page only looks on.

import { get, look, post, privacy, recall, Refusal, remember, repeat, server } from "./api.js";
import { announce, button, byId, copy, delegate, h, messageOf, patch, say } from "./dom.js";
import { messageElement } from "./messages.js";
import { refreshSidebar } from "./sidebar.js";

/**
 * @typedef {import("./messages.js").Message} Message
 * @typedef {{effort: string, system: string, sampling: Record<string, unknown>}} Settings
 * @typedef {Settings & {id: string, title: string, messages: Message[], reply: import("./messages.js").Reply | null}} Conversation
 */

/** A long conversation shows its last messages, and earlier ones on request. */
const SHOWN_AT_ONCE = 100;
const MOST_THUMBNAILS = 4;
const FOLLOW_PIXELS = 8;
/** @type {Message} */
const UNSAID = {
  key: "",
  versions: [],
  role: "assistant",
  text: "",
  reasoning: "",
  files: [],
  pictures: 0,
  ending: null,
  error: null,
  usage: null,
};

/** Its id is empty until its first question is sent. @type {Conversation} */
export let conversation = blank();
let firstShown = 0;
let editedKey = "";
let isOffline = false;
let isOpening = false;
/** Counts what the user has done, so that an older answer of the server's is not taken for the present. */
let epoch = 0;
/** Each shown message's element, with what it was made from. @type {Map<number, {look: string, element: Element}>} */
let drawn = new Map();
/** @type {Map<string, string[]>} */
const thumbnails = new Map();

/** @returns {Conversation} */
function blank() {
  return {
    id: "",
    title: "",
    messages: [],
    reply: null,
    effort: server.effort,
    system: "",
    sampling: {},
    ...recall("settings"),
  };
}

export const isBusy = () => conversation.reply !== null || isOpening;

/** @param {string} message */
export const complain = (message) => say(byId("problem"), message);

/** @param {string} id empty for a new conversation */
export async function openConversation(id) {
  if (id && id === conversation.id && !isOpening) return;
  epoch += 1;
  isOpening = id !== "";
  editedKey = "";
  complain("");
  show({ ...blank(), id }, true);
  if (id) await reload(true).catch((error) => complain(messageOf(error)));
}

async function reload(isNew = false) {
  const { id } = conversation;
  const asked = epoch;
  try {
    const fresh = await get(`conversations/${id}`);
    if (asked !== epoch) return;
    isOpening = false;
    show(fresh, isNew);
  } catch (error) {
    if (asked !== epoch || !(error instanceof Refusal) || error.status === 0) throw error;
    history.replaceState(null, "", "#chat/new");
    await openConversation("");
    complain(error.message);
  }
}

/** Asks the server to change the conversation, or to create it. @type {(route: string, fields?: object) => Promise<void>} */
export async function change(route, fields = {}) {
  const { id, effort, system, sampling } = conversation;
  const asked = (epoch += 1);
  const fresh = await (id
    ? post(`conversations/${id}${route}`, fields)
    : post("conversations", { effort, system, sampling, ...fields }));
  refreshSidebar();
  if (asked !== epoch) return;
  epoch += 1;
  if (!id && location.hash.startsWith("#chat")) history.replaceState(null, "", `#chat/${fresh.id}`);
  complain("");
  show(fresh, false);
}

/** New conversations begin with the settings that were chosen last. @param {Partial<Settings> & {title?: string}} settings */
export async function changeSettings(settings) {
  if (conversation.id) await change("", settings);
  else show({ ...conversation, ...settings }, false);
  remember("settings", { ...recall("settings"), ...settings, title: undefined });
}

/** @param {Conversation} fresh @param {boolean} isNew */
function show(fresh, isNew) {
  conversation = fresh;
  if (isNew || firstShown >= fresh.messages.length) firstShown = Math.max(0, fresh.messages.length - SHOWN_AT_ONCE);
  if (isNew) {
    drawn = new Map();
    thumbnails.clear();
    byId("messages").replaceChildren();
  }
  remember("open", fresh.id);
  draw();
  document.dispatchEvent(new Event("conversation"));
}

export function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

/** @param {boolean} offline */
export function setOffline(offline) {
  const isBack = isOffline && !offline;
  isOffline = offline;
  if (isBack && conversation.id) reload(isOpening).catch(() => {});
  draw();
}

function welcome() {
  const warning = server.demo
    ? "This is not Kimi K3, but a tiny demo model. Ask it what it can do."
    : server.made_up && "These weights are made up, so the text means nothing.";
  const patience = "An answer goes on after you close this page.";
  return h(
    "div",
    { class: "welcome" },
    h("h2", {}, "What would you like to ask?"),
    warning && h("p", {}, h("strong", {}, warning)),
    h("p", {}, `${patience} ${privacy()}`),
    conversation.system && h("p", {}, `The system prompt is: ${conversation.system.slice(0, 200)}`),
  );
}

/** Formatting that arrives late would replace the very text that is selected. @param {Element} element */
function holdsSelection(element) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(element, true);
}

/** @param {Message} message */
function thumbnailsOf({ key, pictures }) {
  if (pictures > 0 && !thumbnails.has(key)) {
    thumbnails.set(key, []);
    const numbers = [...Array(Math.min(pictures, MOST_THUMBNAILS)).keys()];
    const urls = numbers.map(
      async (number) => (await get(`conversations/${conversation.id}/picture`, { key, number })).url,
    );
    Promise.all(urls)
      .then(
        (all) => thumbnails.set(key, all),
        () => {},
      )
      .then(draw);
  }
  return thumbnails.get(key) ?? [];
}

function draw() {
  const scroller = byId("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  const { id, reply } = conversation;
  const messages = [
    ...conversation.messages,
    ...(reply && conversation.messages.at(-1)?.role !== "assistant" ? [UNSAID] : []),
  ];
  const elements = messages.slice(firstShown).map((message, offset) => {
    const place = firstShown + offset;
    const isLast = place === messages.length - 1;
    const isEdited = message.key !== "" && message.key === editedKey;
    const scene = {
      place,
      isLast,
      isEdited,
      isBusy: reply !== null,
      reply: isLast ? reply : null,
      isOffline: isLast && isOffline,
      pictures: thumbnailsOf(message),
    };
    const look = JSON.stringify([
      { ...message, text: "", reasoning: "" },
      { ...scene, pictures: scene.pictures.length },
    ]);
    const known = drawn.get(place);
    if (known && (known.look === look || (scene.reply && holdsSelection(known.element)))) return known.element;
    const element = messageElement(message, scene);
    drawn.set(place, { look, element: known?.element ?? element });
    return element;
  });
  const earlier = firstShown > 0 && h("p", { "data-key": "earlier" }, button("Show earlier messages", "showEarlier"));
  patch(byId("messages"), earlier, id ? elements : welcome());
  for (const [place, { element }] of drawn) if (!element.isConnected) drawn.delete(place);
  if (follows && id) scrollToEnd();
}

async function followReply() {
  if (!conversation.reply) return;
  const asked = epoch;
  const { reply } = await look(`app/conversations/${conversation.id}/reply`);
  if (asked !== epoch) return;
  if (reply) {
    conversation.reply = reply;
    return draw();
  }
  await reload();
  refreshSidebar();
  const last = conversation.messages.at(-1);
  announce(last?.error ?? (last?.role === "assistant" ? `The answer: ${last.text}` : "There is no answer."));
}

/** @param {HTMLElement} element */
const placeOf = (element) => Number(/** @type {HTMLElement} */ (element.closest("article")).dataset.place);

/** @param {HTMLElement} element */
const messageAt = (element) => conversation.messages[placeOf(element)];

/** The button that was pressed is gone afterwards. @type {(route: string, fields?: object) => Promise<void>} */
async function startReply(route, fields) {
  await change(route, fields);
  editedKey = "";
  draw();
  byId("text").focus();
  scrollToEnd();
}

export function startChat() {
  delegate(
    byId("messages"),
    {
      copy: (element) => copy(messageAt(element).text, element),
      copyCode: (element) => copy(element.closest(".code").querySelector("code").textContent, element),
      edit(element) {
        const article = element.closest("article");
        editedKey = messageAt(element).key;
        draw();
        article.querySelector("textarea").focus();
      },
      cancelEdit() {
        editedKey = "";
        draw();
        byId("text").focus();
      },
      sendEdit: (form) => startReply("/ask", { text: form.elements.text.value, replaces: editedKey }),
      regenerate(element) {
        const question = conversation.messages.slice(0, placeOf(element) + 1).findLast(({ role }) => role === "user");
        return startReply("/regenerate", { key: question?.key });
      },
      goOn: () => startReply("/continue"),
      choose: ({ dataset }) => dataset.version && !isBusy() && change("/choose", { key: dataset.version }),
      showEarlier() {
        const scroller = byId("scroller");
        const below = scroller.scrollHeight - scroller.scrollTop;
        firstShown = Math.max(0, firstShown - SHOWN_AT_ONCE);
        draw();
        scroller.scrollTop = scroller.scrollHeight - below;
        scroller.focus();
      },
    },
    complain,
  );
  // Another tab, or `chat`, may have gone on meanwhile.
  addEventListener("focus", () => conversation.id && reload(isOpening).catch(() => {}));
  repeat(300, followReply);
}
