// The model's Markdown as elements. HTML in it stays text, and no address becomes a link or a picture.

import { button, h } from "./dom.js";
import { Marked } from "./vendor/marked.js";
import purify from "./vendor/purify.js";

const TAGS = "p br hr h1 h2 h3 h4 h5 h6 strong em del code pre blockquote ul ol li table thead tbody tr th td".split(
  " ",
);

/** @param {string} text */
const escaped = (text) => h("span", {}, text).innerHTML;

/** @type {(label: string, address: string, text: string) => string} */
const withAddress = (label, address, text) =>
  address === text || address === `mailto:${text}` ? label : `${label} (${escaped(address)})`;

const parser = new Marked({
  breaks: true,
  // With no tag recognised, all HTML is escaped as ordinary text.
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    link({ href, text, tokens }) {
      return withAddress(this.parser.parseInline(tokens), href, text);
    },
    image: (/** @type {any} */ { href, text }) => withAddress(escaped(text || "Picture"), href, ""),
    checkbox: (/** @type {any} */ { checked }) => (checked ? "☑ " : "☐ "),
  },
});

/** @param {string} text @returns {Node | null} */
function parse(text) {
  try {
    return purify.sanitize(parser.parse(text, { async: false }), {
      ALLOWED_TAGS: TAGS,
      ALLOWED_ATTR: ["align", "start", "class"],
      ALLOW_DATA_ATTR: false,
      RETURN_DOM_FRAGMENT: true,
    });
  } catch {
    // Thousands of nested quotes overflow the parser's stack.
    return h("p", { class: "plain" }, text);
  }
}

/** @param {string} text */
export function markdown(text) {
  const root = h("div", { class: "text markdown" }, parse(text));
  for (const table of root.querySelectorAll("table")) {
    table.replaceWith(h("div", { class: "wide", tabindex: 0 }, table.cloneNode(true)));
  }
  for (const block of root.querySelectorAll("pre")) {
    const language = block.firstElementChild?.className.replace("language-", "");
    const bar = h("div", {}, h("span", { class: "faint" }, language), button("Copy", "copyCode", { class: "quiet" }));
    block.replaceWith(h("div", { class: "code" }, bar, h("pre", { tabindex: 0 }, h("code", {}, block.textContent))));
  }
  return root;
}
