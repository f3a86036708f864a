// Starts the page, shows the screen that the address names, and watches that the server answers.

import { giveUpCalls, look, recall, repeat, server } from "./api.js";
import { openConversation, setOffline, startChat } from "./chat.js";
import { attach, startComposer } from "./composer.js";
import { byId, say } from "./dom.js";
import { createJob, openJobs, startJobs } from "./jobs.js";
import { refreshMachine, startMachine } from "./machine.js";
import { startSettings } from "./settings.js";
import { startSidebar } from "./sidebar.js";

const SCREENS = ["chat", "jobs", "machine"];
const OFFLINE = "The server does not answer. This page keeps trying, and goes on by itself when millrace is back.";

let hasStarted = false;

function route() {
  const [name, given = ""] = location.hash.slice(1).split("/");
  const screen = SCREENS.includes(name) ? name : "chat";
  const id = given.replace(/[^\w.-]/g, "");
  for (const other of SCREENS) {
    byId(other).hidden = other !== screen;
    byId(`to-${other}`).ariaCurrent = other === screen ? "page" : null;
  }
  byId("sidebar").hidden = screen !== "chat";
  document.body.classList.toggle("chatting", screen === "chat");
  document.title = `${byId(`to-${screen}`).textContent} – millrace`;
  if (screen === "jobs") {
    openJobs(id);
    byId("jobs").querySelector("h2").focus();
  } else if (screen === "machine") {
    refreshMachine();
  } else {
    const chosen = id || (recall("open") ?? "new");
    history.replaceState(null, "", `#chat/${chosen}`);
    openConversation(chosen === "new" ? "" : chosen);
    // On a phone, the keyboard would cover the conversation.
    if (!matchMedia("(pointer: coarse)").matches) byId("text").focus();
  }
}

/** What the commands also pass over in a folder. */
const HIDDEN = /^(\.|__MACOSX$)/;

/** A dropped folder stands for the files in it. @type {(entry: any) => Promise<File[]>} */
async function filesIn(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader();
  const files = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) return files;
    for (const child of batch) if (!HIDDEN.test(child.name)) files.push(...(await filesIn(child)));
  }
}

/** A browser would otherwise leave the page for the file. @param {DragEvent} event */
async function drop(event) {
  const transfer = event.dataTransfer;
  if (!transfer?.types.includes("Files")) return;
  event.preventDefault();
  if (event.type !== "drop") return;
  const found = [...transfer.items].map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry ? filesIn(entry) : [item.getAsFile() ?? []].flat();
  });
  const files = (await Promise.all(found)).flat();
  await (byId("chat").hidden ? createJob(files) : attach(files));
}

function start() {
  hasStarted = true;
  for (const startPart of [startChat, startComposer, startSettings, startSidebar, startJobs, startMachine]) startPart();
  addEventListener("hashchange", route);
  addEventListener("dragover", drop);
  addEventListener("drop", drop);
  route();
}

async function watch() {
  const status = await look("status").catch(() => null);
  const wasOffline = !byId("offline").hidden;
  say(byId("offline"), status ? "" : OFFLINE);
  if (status) Object.assign(server, status);
  else giveUpCalls();
  byId("model").textContent = server.demo
    ? "Demo model, not Kimi K3"
    : server.made_up
      ? "Made-up weights"
      : server.model;
  if (status && !hasStarted) start();
  if (hasStarted && wasOffline !== !status) setOffline(!status);
}

repeat(1500, watch);
