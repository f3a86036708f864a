// Building and updating elements. Text enters only as text nodes and attributes, and so never becomes markup.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

const SVG_TAGS = ["svg", "polygon", "polyline"];

/** @type {(id: string) => any} */
export const byId = (id) => document.getElementById(id);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement} */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodesOf(children));
  return /** @type {HTMLElement} */ (element);
}

/** @type {(child: Child) => Node[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (child === false || child == null || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/** @type {(label: string, action: string, attributes?: Attributes) => HTMLElement} */
export const button = (label, action, attributes = {}) =>
  h("button", { type: "button", "data-action": action, ...attributes }, label);

/** @type {(text: string) => Child} */
export const problem = (text) => text && h("p", { class: "problem", role: "alert" }, text);

/** @type {(pairs: Child[][], attributes?: Attributes) => HTMLElement} */
export const terms = (pairs, attributes = {}) =>
  h(
    "dl",
    attributes,
    pairs.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );

/** Shows `text` in an element that is hidden without any. @type {(element: HTMLElement, text: string) => void} */
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** For screen readers. @param {string} text */
export function announce(text) {
  byId("announcer").textContent = text;
}

/**
 * Makes the children of `live` like `children`, and touches only what differs. So the focus, a selection, typed text
 * and unfolded parts all stay. An element with another `data-key` is replaced, and one that is already in place is skipped.
 * @type {(live: Node, ...children: Child[]) => void}
 */
export function patch(live, ...children) {
  const fresh = nodesOf(children);
  const keys = new Set(fresh.map(keyOf));
  for (const node of [...live.childNodes]) {
    if (keyOf(node) && !keys.has(keyOf(node))) node.remove();
  }
  /** @type {Node | null} */
  let old = live.firstChild;
  for (const node of fresh) {
    if (old && old.nodeName === node.nodeName && keyOf(old) === keyOf(node)) {
      update(old, node);
      old = old.nextSibling;
    } else if (old && !keyOf(old) && !keyOf(node)) {
      const next = old.nextSibling;
      live.replaceChild(node, old);
      old = next;
    } else {
      live.insertBefore(node, old);
    }
  }
  while (old) {
    const next = old.nextSibling;
    live.removeChild(old);
    old = next;
  }
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (old === fresh) return;
  if (old instanceof Text && fresh instanceof Text) {
    let same = 0;
    while (same < old.length && old.data[same] === fresh.data[same]) same += 1;
    if (same < old.length || same < fresh.length) old.replaceData(same, old.length - same, fresh.data.slice(same));
  } else if (old instanceof Element && fresh instanceof Element) {
    for (const { name } of [...old.attributes]) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    patch(old, [...fresh.childNodes]);
  }
}

/**
 * Calls the handler that an element's `data-action` names: a button's at a click, and a form's when it is submitted.
 * @type {(root: HTMLElement, handlers: Record<string, (element: any) => unknown>, onError: (message: string) => void) => void}
 */
export function delegate(root, handlers, onError) {
  /** @type {(element: any) => Promise<void>} */
  const run = async (element) => {
    try {
      await handlers[element?.dataset.action]?.(element);
    } catch (error) {
      onError(messageOf(error));
    }
  };
  // The second click of a double click could land on a button that the first has brought up.
  root.addEventListener("click", (event) => {
    const element = /** @type {Element} */ (event.target).closest("button");
    if (event.detail > 1 && element && !element.hasAttribute("data-repeats")) event.preventDefault();
    else run(element);
  });
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    run(event.target);
  });
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(name: string, content: Blob) => void} */
export function saveFile(name, content) {
  const url = URL.createObjectURL(content);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** The clipboard's own interface is missing on a page that comes over plain HTTP. @type {(text: string, source: HTMLElement) => void} */
export function copy(text, source) {
  /** @param {ClipboardEvent} event */
  const fill = (event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  source.textContent = isCopied ? "Copied" : "Not copied";
  announce(source.textContent);
  setTimeout(() => (source.textContent = "Copy"), 1500);
}

/** @type {(question: string, verb: string) => Promise<boolean>} */
export function confirmThat(question, verb) {
  const dialog = byId("confirmation");
  byId("question").textContent = question;
  byId("accept").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  byId("decline").onclick = () => dialog.close();
  byId("confirmation-form").onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    dialog.close("accepted");
  };
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "accepted")));
}
