// The box in which a question is written, and its attachments. Its text leaves only once the server has stored it.

import { post, recall, remember } from "./api.js";
import { change, changeSettings, complain, conversation, isBusy, scrollToEnd } from "./chat.js";
import { announce, button, byId, delegate, h, messageOf, patch } from "./dom.js";
import { count, duration, size } from "./words.js";

/** @typedef {{filename: string, file_data: string, cost: string}} Attachment Its cost is empty while it is being read. */

/** Base64 makes it a third larger, and the server takes 44 MB of text. */
const LARGEST_BYTES = 30e6;

/** For each conversation. @type {Map<string, Attachment[]>} */
const attachments = new Map();
/** The conversation whose draft is in the box. @type {string | null} */
let owner = null;
let isSending = false;

const attached = () => attachments.get(conversation.id) ?? [];

function draw() {
  const text = byId("text");
  if (owner !== conversation.id) {
    // What is typed while a first question is on its way belongs to the same conversation.
    if (!isSending || owner !== "") text.value = recall(`draft ${conversation.id}`) ?? "";
    owner = conversation.id;
    fitBox();
  }
  const isAnswering = conversation.reply !== null;
  if (!isAnswering && document.activeElement === byId("stop")) text.focus();
  byId("stop").hidden = !isAnswering;
  byId("send").setAttribute("aria-disabled", String(isSending || isBusy()));
  byId("effort").value = conversation.effort;
  byId("effort").disabled = isAnswering;
  const chip = (/** @type {Attachment} */ { filename, cost }, /** @type {number} */ place) =>
    h(
      "li",
      {},
      `${filename} `,
      h("span", { class: "faint" }, cost || "reading…"),
      button("×", "detach", { class: "quiet", "data-place": place, "aria-label": `Remove ${filename}` }),
    );
  patch(byId("attachments"), attached().map(chip));
}

function fitBox() {
  const text = byId("text");
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
}

function keepDraft() {
  remember(`draft ${conversation.id}`, byId("text").value);
  fitBox();
}

async function send() {
  const box = byId("text");
  const text = box.value;
  const files = attached();
  if (isSending || (!text.trim() && files.length === 0)) return;
  if (isBusy()) return announce("Wait for the answer, or stop it.");
  if (files.some(({ cost }) => !cost))
    return complain("An attachment is still being read. Send the message in a moment.");
  const { id } = conversation;
  isSending = true;
  draw();
  try {
    await change("/ask", { text, files });
    attachments.delete(id);
    remember(`draft ${id}`, "");
    box.value = box.value.startsWith(text) ? box.value.slice(text.length) : (recall(`draft ${conversation.id}`) ?? "");
    keepDraft();
    scrollToEnd();
    announce("Sent. The model is reading.");
  } finally {
    isSending = false;
    draw();
  }
}

/** @type {(file: File) => Promise<string>} */
const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error("The browser cannot read it. If it is a folder, attach its files."));
    reader.readAsDataURL(file);
  });

/** @param {File[]} files */
export async function attach(files) {
  const { id } = conversation;
  complain("");
  const failures = [];
  for (const file of files) {
    const attachment = { filename: file.name, file_data: "", cost: "" };
    attachments.set(id, [...(attachments.get(id) ?? []), attachment]);
    draw();
    try {
      if (file.size > LARGEST_BYTES)
        throw new Error(`It is past the limit of ${size(LARGEST_BYTES)}. Split it, or make it a job.`);
      attachment.file_data = await dataUrlOf(file);
      const { tokens, seconds } = await post("estimate", { files: [attachment] });
      attachment.cost = count(tokens, "token") + (seconds === null ? "" : `, about ${duration(seconds)}`);
      announce(`${file.name} is attached: ${attachment.cost}.`);
    } catch (error) {
      detach(id, attachment);
      failures.push(`${file.name}: ${messageOf(error)}`);
      complain(failures.join(" "));
    }
    draw();
  }
}

/** @param {string} id @param {Attachment} attachment */
function detach(id, attachment) {
  attachments.set(
    id,
    (attachments.get(id) ?? []).filter((other) => other !== attachment),
  );
}

async function changeEffort() {
  try {
    await changeSettings({ effort: byId("effort").value });
    if (conversation.id) complain("With another level of thinking, the model reads the whole conversation again.");
  } catch (error) {
    complain(messageOf(error));
    draw();
  }
}

export function startComposer() {
  const form = byId("composer");
  const text = byId("text");
  const handlers = {
    send,
    stop: () => change("/stop"),
    pick: () => byId("picker").click(),
    detach(/** @type {HTMLElement} */ element) {
      detach(conversation.id, attached()[Number(element.dataset.place)]);
      draw();
      text.focus();
    },
  };
  delegate(form, handlers, complain);
  text.addEventListener("input", keepDraft);
  text.addEventListener("keydown", (/** @type {KeyboardEvent} */ event) => {
    // A phone's keyboard has no other way to start a line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    form.requestSubmit();
  });
  text.addEventListener("paste", (/** @type {ClipboardEvent} */ { clipboardData }) => {
    // A spreadsheet's cells come both as text and as a picture.
    if (clipboardData?.files.length && !clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
  });
  byId("picker").addEventListener("change", () => {
    attach([...byId("picker").files]);
    byId("picker").value = "";
  });
  byId("effort").addEventListener("change", changeEffort);
  document.addEventListener("conversation", draw);
}
