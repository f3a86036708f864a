// The list of conversations. On a phone it is a drawer.

import { get, repeat } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { moment } from "./words.js";

const MOST_LISTED = 300;
const TYPING_MILLISECONDS = 200;

/** @type {{id: string, title: string, changed: number, answering: boolean}[]} */
let listed = [];
let asked = 0;

function draw() {
  const entry = (/** @type {typeof listed[0]} */ { id, title, changed, answering }) => {
    const href = `#chat/${id}`;
    const note = h("span", { class: "faint" }, answering ? "Answering…" : moment(changed));
    return h("li", {}, h("a", { href, "aria-current": location.hash === href && "page" }, h("span", {}, title), note));
  };
  const nothing =
    listed.length === 0 && (byId("search").value ? "Nothing matches." : "Your conversations will be listed here.");
  const note = nothing || (listed.length > MOST_LISTED && "Search to find older ones.");
  patch(byId("conversations"), listed.slice(0, MOST_LISTED).map(entry), note && h("li", { class: "faint" }, note));
}

export async function refreshSidebar() {
  const own = (asked += 1);
  const fresh = await get("conversations", { search: byId("search").value }).catch(() => null);
  if (fresh && own === asked) listed = fresh.conversations;
  draw();
}

/** @param {boolean} isOpen */
function setDrawer(isOpen) {
  byId("sidebar").classList.toggle("open", isOpen);
  byId("menu").setAttribute("aria-expanded", String(isOpen));
}

export function startSidebar() {
  let typing = 0;
  byId("search").addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(refreshSidebar, TYPING_MILLISECONDS);
  });
  document.addEventListener("click", (event) => {
    const target = /** @type {Element} */ (event.target);
    if (target.id === "menu") setDrawer(!byId("sidebar").classList.contains("open"));
    else if (target.closest("a") || !target.closest("#sidebar")) setDrawer(false);
  });
  document.addEventListener("keydown", ({ key }) => key === "Escape" && setDrawer(false));
  document.addEventListener("conversation", draw);
  // A search reads every file, so it is not repeated.
  repeat(3000, async () => !byId("sidebar").hidden && !byId("search").value && refreshSidebar());
}
