// A job's rows beside their source, for a person to confirm or correct. The server has them, a page at a time.

import { get, post } from "./api.js";
import { announce, button, byId, h, messageOf, problem, terms } from "./dom.js";
import { figure, percent } from "./words.js";

/**
 * @typedef {{number: number, cells: string[], done: boolean, doubtful: boolean, problem: string | null, checked: string[] | null}} Row
 * @typedef {{columns: string[], first_answer: number, total: number, doubtful: number, unchecked: number, rows: Row[]}} Page
 */

const ROWS = 25;

export class Review {
  /** @type {Page | null} */
  page = null;
  from = 0;
  onlyDoubtful = true;
  /** The place on the page of the row that is open. */
  place = 0;
  /** @type {{number: number, parts?: {text?: string, picture?: string}[], cut?: boolean, problem?: string} | null} */
  source = null;
  asked = 0;

  /** @param {import("./jobs.js").Job} job @param {() => void} redraw */
  constructor(job, redraw) {
    this.job = job;
    this.redraw = redraw;
    this.answers = Math.max(1, job.order.fields.length);
  }

  /** Opens the first page, with all rows if none is doubtful. */
  async begin() {
    await this.turnTo(0);
    if (this.page?.doubtful === 0) await this.filter(false);
  }

  /** @param {boolean} onlyDoubtful */
  filter(onlyDoubtful) {
    this.onlyDoubtful = onlyDoubtful;
    return this.turnTo(0);
  }

  /** @param {number} from @param {number} [place] by default that of the first row that wants a look */
  async turnTo(from, place) {
    const asked = (this.asked += 1);
    /** @type {Page} */
    const page = await get(`jobs/${this.job.id}/rows`, {
      from,
      count: ROWS,
      only: this.onlyDoubtful ? "doubtful" : "",
    });
    if (asked !== this.asked) return;
    this.page = page;
    this.from = from;
    await this.open(
      place ??
        Math.max(
          0,
          page.rows.findIndex((row) => row.doubtful && !row.checked),
        ),
    );
  }

  listed() {
    return (this.onlyDoubtful ? this.page?.doubtful : this.page?.total) ?? 0;
  }

  /** @param {number} pages */
  async step(pages) {
    const from = this.from + pages * ROWS;
    if (from >= 0 && from < this.listed()) await this.turnTo(from);
  }

  /** @param {number} place counted from 1 among the listed rows */
  jumpTo(place) {
    const index = Math.min(Math.max(place, 1), Math.max(1, this.listed())) - 1;
    return this.turnTo(index - (index % ROWS), index % ROWS);
  }

  hasDocuments() {
    return this.page?.columns[0] === "file" && this.page.columns.at(-1) === "error";
  }

  /** @param {number} place */
  async open(place) {
    this.place = place;
    const number = this.page?.rows[place]?.number;
    this.redraw();
    if (number === undefined || !this.hasDocuments() || this.source?.number === number) return;
    const source = await get(`jobs/${this.job.id}/source`, { number }).catch((error) => ({
      problem: messageOf(error),
    }));
    if (this.page?.rows[this.place]?.number === number) this.source = { number, ...source };
    this.redraw();
  }

  /** Stores the open row's answers, and goes on to the next row. @param {string[] | null} values null takes the check back */
  async save(values) {
    const { number, done } = /** @type {Page} */ (this.page).rows[this.place];
    // A check would override the answer that is still to come.
    if (values && !done) return;
    await post(`jobs/${this.job.id}/rows`, { number, values });
    announce(`Row ${number + 1} is saved.`);
    await this.jumpTo(this.from + this.place + (values ? 2 : 1));
    byId("row")?.querySelector("select, input, textarea")?.focus({ preventScroll: true });
  }

  /** @param {Row} row */
  modelsAnswers({ cells }) {
    const first = this.page?.first_answer ?? 0;
    return cells.slice(first, first + this.answers);
  }

  /** @param {Row} row */
  state(row) {
    if (row.checked)
      return row.checked.every((value, place) => value === this.modelsAnswers(row)[place]) ? "Confirmed" : "Corrected";
    if (!row.done) return "Not done";
    return row.problem ? "Failed" : row.doubtful ? "Doubtful" : "";
  }

  element() {
    const { page } = this;
    if (!page) return null;
    /** @type {(label: string, isDoubtful: boolean) => HTMLElement} */
    const choice = (label, isDoubtful) =>
      h(
        "label",
        { class: "inline" },
        h("input", {
          type: "radio",
          name: "only",
          value: isDoubtful ? "doubtful" : "all",
          checked: this.onlyDoubtful === isDoubtful,
        }),
        label,
      );
    const summary =
      page.doubtful === 0
        ? "No row is doubtful."
        : page.unchecked === 0
          ? "You have checked every doubtful row."
          : `Doubtful rows left to check: ${figure(page.unchecked)}.`;
    const row = page.rows[this.place];
    return h(
      "div",
      { "data-key": "review" },
      h("h3", {}, "Review"),
      h("p", { class: "faint" }, `${summary} Your corrections go into the download.`),
      h(
        "fieldset",
        { "aria-label": "Rows to list", "data-key": `only ${page.doubtful === 0}` },
        page.doubtful > 0 && [
          choice(`Doubtful (${figure(page.doubtful)})`, true),
          choice(`All (${figure(page.total)})`, false),
        ],
      ),
      h("div", { class: "review" }, h("div", {}, this.table(page), this.pager(page)), row && this.detail(page, row)),
    );
  }

  /** @param {Page} page */
  table({ rows, first_answer: first }) {
    const line = (/** @type {Row} */ row, /** @type {number} */ place) =>
      h(
        "tr",
        { class: row.doubtful && !row.checked && "doubtful", "aria-current": place === this.place && "true" },
        h(
          "td",
          {},
          button(String(row.number + 1), "openRow", {
            class: "quiet",
            "data-place": place,
            "aria-label": `Open row ${row.number + 1}`,
          }),
        ),
        h("td", {}, row.cells.slice(0, first).filter(Boolean).join(" · ").slice(0, 200)),
        h("td", {}, (row.checked ?? this.modelsAnswers(row)).filter(Boolean).join(" · ").slice(0, 200)),
        h("td", { class: row.checked && "checked" }, this.state(row)),
      );
    const names = ["Row", "Source", this.job.order.labels.length > 0 ? "Label" : "Fields", "State"];
    return h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          names.map((name) => h("th", {}, name)),
        ),
      ),
      h("tbody", {}, rows.map(line)),
    );
  }

  /** @param {Page} page */
  pager({ rows }) {
    if (this.listed() <= ROWS) return null;
    /** @type {(label: string, pages: number, isOff: boolean) => HTMLElement} */
    const step = (label, pages, isOff) =>
      button(label, "step", { "data-pages": pages, "data-repeats": true, "aria-disabled": String(isOff) });
    const place = h("input", {
      name: "place",
      type: "number",
      min: 1,
      max: this.listed(),
      required: true,
      "aria-label": "Go to",
      placeholder: "Go to",
    });
    const range = h(
      "span",
      { class: "faint" },
      `${figure(this.from + 1)} to ${figure(this.from + rows.length)} of ${figure(this.listed())}`,
    );
    return h(
      "form",
      { class: "actions", "data-action": "jump" },
      step("Previous", -1, this.from === 0),
      step("Next", 1, this.from + ROWS >= this.listed()),
      range,
      place,
    );
  }

  /** @param {Page} page @param {Row} row */
  detail(page, row) {
    const values = row.checked ?? this.modelsAnswers(row);
    const figures = row.cells.slice(page.first_answer + this.answers);
    const { labels, fields } = this.job.order;
    return h(
      "form",
      { id: "row", class: "card", "data-action": "saveRow", "data-key": JSON.stringify([row.number, values]) },
      h("h3", {}, this.hasDocuments() ? row.cells[0] : `Row ${row.number + 1}`),
      h("div", { class: "source", tabindex: 0, role: "region", "aria-label": "Source" }, this.sourceOf(page, row)),
      h("div", {}, problem(row.problem ?? "")),
      labels.length > 0
        ? labelInput(labels, values[0], figures)
        : fields.map((field, place) => fieldInput(field, values[place], figures[place], figures[this.answers + place])),
      h(
        "div",
        { class: "actions" },
        row.done && h("button", { class: "primary" }, "Save and go on"),
        row.checked && button("Take back", "uncheck"),
      ),
    );
  }

  /** @param {Page} page @param {Row} row */
  sourceOf({ columns, first_answer: first }, row) {
    if (!this.hasDocuments()) return terms(columns.slice(0, first).map((name, place) => [name, row.cells[place]]));
    if (this.source?.number !== row.number) return "Reading the document…";
    const { parts = [], cut, problem: cause } = this.source;
    const shown = parts.map(({ text, picture }) =>
      picture ? h("img", { src: picture, alt: "A page of the document" }) : h("div", { class: "plain" }, text),
    );
    return [
      shown,
      cause && "This document cannot be shown.",
      cut && h("p", { class: "faint" }, "The rest of this document is not shown here."),
    ];
  }
}

/** The likeliest labels come first. @type {(labels: string[], value: string, shares: string[]) => HTMLElement} */
function labelInput(labels, value, shares) {
  const ranked = labels
    .map((label, place) => ({ label, share: shares[place] }))
    .sort((one, other) => Number(other.share) - Number(one.share));
  const options = ranked.map(({ label, share }) =>
    h("option", { value: label, selected: label === value }, share ? `${label} (${percent(Number(share))})` : label),
  );
  return h(
    "label",
    {},
    "Label",
    h("select", { name: "value" }, options, h("option", { value: "", selected: !value }, "No label")),
  );
}

/** @type {(field: string, value: string, probability: string, isFound: string) => HTMLElement} */
function fieldInput(field, value, probability, isFound) {
  const [, name, type] = field.match(/^(.*?)(?::\s*(\w+))?$/s) ?? [];
  const note = [probability && `${percent(Number(probability))} likely`, isFound === "false" && "not in the text"]
    .filter(Boolean)
    .join(", ");
  const options = Object.entries({ "": "Not given", true: "Yes", false: "No" }).map(([own, label]) =>
    h("option", { value: own, selected: own === value }, label),
  );
  // An input would drop the line breaks.
  const box = value.includes("\n")
    ? h("textarea", { name: "value" }, value)
    : h("input", { name: "value", value, placeholder: { date: "YYYY-MM-DD", number: "1234.50" }[type] });
  const input = type === "boolean" ? h("select", { name: "value" }, options) : box;
  return h(
    "label",
    {},
    h("span", {}, `${name} `, h("span", { class: isFound === "false" ? "problem" : "faint" }, note)),
    input,
  );
}
