// The dialog for a conversation's name, system prompt and sampling, which also exports and deletes it.

import { get, remember, remove } from "./api.js";
import { changeSettings, conversation } from "./chat.js";
import { byId, confirmThat, delegate, saveFile, say } from "./dom.js";
import { refreshSidebar } from "./sidebar.js";

const SAMPLING = ["temperature", "top_p", "max_tokens"];

function open() {
  const { elements } = byId("settings-form");
  elements.title.value = conversation.title;
  elements.system.value = conversation.system;
  for (const name of SAMPLING) elements[name].value = conversation.sampling[name] ?? "";
  for (const name of ["system", ...SAMPLING]) elements[name].disabled = conversation.reply !== null;
  byId("title-row").hidden = byId("keeping").hidden = !conversation.id;
  say(byId("settings-problem"), "");
  byId("settings").showModal();
}

/** @param {any} form */
async function save({ elements }) {
  const sampling = { ...conversation.sampling };
  for (const name of SAMPLING) {
    if (elements[name].value === "") delete sampling[name];
    else sampling[name] = Number(elements[name].value);
  }
  const typed = Object.entries({ title: elements.title.value, system: elements.system.value, sampling });
  const before = /** @type {Record<string, unknown>} */ (conversation);
  const changed = typed.filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name]));
  await changeSettings(Object.fromEntries(changed));
  byId("settings").close();
}

/** @param {HTMLElement} element */
async function exportAs({ dataset: { format = "" } }) {
  const { title, text } = await get(`conversations/${conversation.id}/export`, { format });
  saveFile(`${title}.${format === "json" ? "json" : "md"}`, new Blob([text]));
}

async function deleteIt() {
  const { id, title } = conversation;
  if (!(await confirmThat(`Delete “${title}”? This cannot be undone.`, "Delete it"))) return;
  await remove(`conversations/${id}`);
  remember(`draft ${id}`, "");
  byId("settings").close();
  location.hash = "#chat/new";
  refreshSidebar();
}

export function startSettings() {
  byId("open-settings").addEventListener("click", open);
  const handlers = { save, export: exportAs, delete: deleteIt, close: () => byId("settings").close() };
  delegate(byId("settings"), handlers, (message) => say(byId("settings-problem"), message));
}
