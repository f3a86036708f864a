// The form that tells a new job what to do, with its forecast.

import { post, recall, remember } from "./api.js";
import { button, byId, h, problem } from "./dom.js";
import { count, duration, figure, moment, sentence } from "./words.js";

/**
 * @typedef {import("./jobs.js").Job} Job
 * @typedef {{labels: string[], fields: string[], instructions: string, columns: string[], sheet: string | null,
 *   header_line: number | null, review_below: number | null}} Order
 * @typedef {{columns: string[], rows: number, first_rows: string[][]}} Table
 * @typedef {{names: string[], sheets: string[], sheet: string | null, table: Table | null, problem: string | null}} Preview
 */

const TYPES = { text: "Text", number: "Amount", date: "Date", boolean: "Yes or no" };
const USUAL_FIELDS = ["vendor:text", "date:date", "total:number"];
const TONIGHT = "22:00";

export class OrderForm {
  /** @type {Preview | null} */
  preview = null;
  isWorking = false;
  /** Rows of fields get new keys when one is removed, since an input keeps what was typed in it. */
  generation = 0;

  /** @param {Job} job @param {() => void} redraw */
  constructor(job, redraw) {
    this.id = job.id;
    this.redraw = redraw;
    const typed = recall(`order ${job.id}`);
    /** Whether the job's forecast is for what the form now says. */
    this.isChecked = job.forecast !== null && !typed;
    /** @type {Order} */
    this.order = typed?.order ?? {
      ...job.order,
      fields: job.order.fields.length > 0 ? job.order.fields : USUAL_FIELDS,
    };
    /** @type {boolean | undefined} */
    this.wantsLabels = typed?.wantsLabels ?? (job.forecast ? job.order.labels.length > 0 : undefined);
  }

  async look() {
    const preview = await post(`jobs/${this.id}/preview`, this.order);
    this.preview = preview;
    this.order.sheet = preview.sheet;
    this.wantsLabels ??= Boolean(preview.table || preview.problem);
    this.redraw();
  }

  /** @param {any} input the control that has changed */
  async read(input) {
    if (input.name === "at") return;
    const data = new FormData(byId("order"));
    const text = (/** @type {string} */ name) => String(data.get(name) ?? "").trim();
    const number = (/** @type {string} */ name) => (text(name) === "" ? null : Number(text(name)));
    const types = data.getAll("type");
    const { order } = this;
    if (data.has("labels"))
      order.labels = text("labels")
        .split(/[,\n]/)
        .map((label) => label.trim())
        .filter(Boolean);
    else order.fields = data.getAll("field").map((name, place) => `${name}:${types[place]}`);
    // No columns would mean all of them.
    if (input.name === "column" && data.has("column")) {
      const ticked = data.getAll("column").map(String);
      order.columns = ticked.length === this.preview?.table?.columns.length ? [] : ticked;
    }
    Object.assign(order, {
      instructions: text("instructions"),
      sheet: data.get("sheet"),
      header_line: number("header_line"),
      review_below: number("review_below"),
    });
    this.wantsLabels = text("kind") === "labels";
    const changesTable = ["sheet", "header_line"].includes(input.name);
    if (changesTable) order.columns = [];
    this.touch();
    if (changesTable) await this.look();
  }

  touch() {
    this.isChecked = false;
    remember(`order ${this.id}`, { order: this.order, wantsLabels: this.wantsLabels });
    this.redraw();
  }

  /** @param {(fields: string[]) => string[]} change */
  changeFields(change) {
    this.order.fields = change(this.order.fields);
    this.generation += 1;
    this.touch();
    [...byId("order").querySelectorAll(".field input")].at(-1)?.focus();
  }

  /** @returns {Promise<Job>} */
  async check() {
    const { order, wantsLabels } = this;
    if (wantsLabels && this.preview?.table && !new FormData(byId("order")).has("column"))
      throw new Error("No column is chosen. Tick at least one.");
    const named = order.fields.filter((field) => !/^\s*:/.test(field));
    const asked = JSON.stringify([order, wantsLabels]);
    this.isWorking = true;
    this.redraw();
    try {
      const job = await post(
        `jobs/${this.id}/order`,
        wantsLabels ? { ...order, fields: [] } : { ...order, labels: [], fields: named },
      );
      this.isChecked = asked === JSON.stringify([this.order, this.wantsLabels]);
      if (this.isChecked) remember(`order ${this.id}`, null);
      return job;
    } finally {
      this.isWorking = false;
      this.redraw();
    }
  }

  /** The next time that the clock shows what the form says, in seconds since 1970. */
  chosenTime() {
    const [hours, minutes] = (byId("order").elements.at.value || TONIGHT).split(":").map(Number);
    const date = new Date();
    date.setHours(hours, minutes, 0, 0);
    if (date.getTime() <= Date.now()) date.setDate(date.getDate() + 1);
    return date.getTime() / 1000;
  }

  /** @param {Job} job */
  element(job) {
    const { preview, order, wantsLabels } = this;
    if (!preview) return h("p", { "data-key": "reading" }, "Reading the files…");
    /** @type {(value: string, label: string) => HTMLElement} */
    const kind = (value, label) =>
      h(
        "label",
        { class: "inline" },
        h("input", { type: "radio", name: "kind", value, checked: wantsLabels === (value === "labels") }),
        label,
      );
    const noun = preview.table ? "row" : "document";
    const usual = wantsLabels ? "the best label leads by less than" : "a field is less likely than";
    return h(
      "form",
      { id: "order", "data-key": "order", "data-action": "check" },
      h("div", { class: "card" }, h("h3", {}, "What you have"), this.source(job, preview)),
      h(
        "div",
        { class: "card" },
        h("h3", {}, "What you want"),
        h(
          "fieldset",
          { "aria-label": "The kind of job" },
          kind("labels", `A label for each ${noun}`),
          kind("fields", "Fields from each document"),
        ),
        wantsLabels ? this.labels() : this.fields(),
        h(
          "label",
          {},
          "Instructions, if any",
          h(
            "textarea",
            { name: "instructions", rows: 2, placeholder: `What the ${wantsLabels ? "labels" : "fields"} mean` },
            order.instructions,
          ),
        ),
        h(
          "details",
          {},
          h("summary", { class: "faint" }, "When a row counts as doubtful"),
          h(
            "label",
            {},
            `When ${usual}`,
            h("input", {
              name: "review_below",
              type: "number",
              min: 0,
              max: 1,
              step: "any",
              value: order.review_below,
              placeholder: wantsLabels ? 0.5 : 0.9,
            }),
          ),
        ),
        h(
          "div",
          { class: "actions" },
          h(
            "button",
            { class: !this.isChecked && "primary", "aria-disabled": String(this.isWorking) },
            this.isWorking ? "Forecasting…" : "See the forecast",
          ),
        ),
        this.isChecked && forecast(job, noun),
      ),
    );
  }

  /** @param {Job} job @param {Preview} preview */
  source(job, { names, sheets, table, problem: cause }) {
    const { order } = this;
    if (!table && !cause)
      return h(
        "p",
        {},
        `${count(job.files, "document")}: ${names.slice(0, 8).join(", ")}${job.files > 8 ? " and more" : ""}`,
      );
    const options = sheets.map((name) => h("option", { value: name, selected: name === order.sheet }, name));
    const header = h("input", {
      name: "header_line",
      type: "number",
      min: 0,
      value: order.header_line,
      placeholder: "Found by itself",
    });
    const controls = h(
      "div",
      { class: "row" },
      sheets.length > 1 && h("label", {}, "Sheet", h("select", { name: "sheet" }, options)),
      h("label", {}, "Header line (0 for none)", header),
    );
    if (!table) return [controls, problem(sentence(cause ?? ""))];
    // A column goes by its number, unless a name could be taken for that.
    const valueOf = (/** @type {number} */ place) =>
      table.columns.includes(String(place + 1)) ? table.columns[place] : String(place + 1);
    const heading = (/** @type {string} */ name, /** @type {number} */ place) => {
      const isChosen = order.columns.length === 0 || order.columns.includes(valueOf(place));
      return h(
        "th",
        {},
        h(
          "label",
          { class: "inline" },
          h("input", { type: "checkbox", name: "column", value: valueOf(place), checked: isChosen }),
          name || `Column ${place + 1}`,
        ),
      );
    };
    const rows = table.first_rows.map((cells) =>
      h(
        "tr",
        {},
        cells.map((cell) => h("td", {}, cell.slice(0, 120))),
      ),
    );
    const key = JSON.stringify([order.sheet, table.columns]);
    return [
      controls,
      h(
        "p",
        { class: "faint" },
        `The table has ${count(table.rows, "row")}, and begins like this. The model sees the ticked columns.`,
      ),
      h(
        "div",
        { class: "wide", "data-key": key },
        h("table", {}, h("thead", {}, h("tr", {}, table.columns.map(heading))), h("tbody", {}, rows)),
      ),
    ];
  }

  labels() {
    const box = h(
      "textarea",
      { name: "labels", rows: 2, required: true, placeholder: "Such as: travel, meals, rent" },
      this.order.labels.join(", "),
    );
    return h("label", { "data-key": "labels" }, "Labels, with commas between them", box);
  }

  fields() {
    const row = (/** @type {string} */ field, /** @type {number} */ place) => {
      const colon = field.lastIndexOf(":");
      const options = Object.entries(TYPES).map(([value, name]) =>
        h("option", { value, selected: value === field.slice(colon + 1) }, name),
      );
      return h(
        "div",
        { class: "field" },
        h("input", { name: "field", value: field.slice(0, colon), "aria-label": `Name of field ${place + 1}` }),
        h("select", { name: "type", "aria-label": `Type of field ${place + 1}` }, options),
        button("×", "removeField", { class: "quiet", "data-place": place, "aria-label": `Remove field ${place + 1}` }),
      );
    };
    return h(
      "fieldset",
      { "data-key": `fields ${this.generation}` },
      h("legend", {}, "Fields"),
      this.order.fields.map(row),
      button("Add a field", "addField"),
    );
  }
}

/** @param {Job} job @param {string} noun */
function forecast({ items, forecast }, noun) {
  const seconds = forecast?.seconds ?? null;
  const time =
    seconds === null
      ? ". The time cannot be forecast."
      : ` in about ${duration(seconds)}. Started now, the job would end at about ${moment(Date.now() / 1000 + seconds)}.`;
  const failures = forecast?.will_fail
    ? ` At least ${figure(forecast.will_fail)} cannot be read, and will be marked for review.`
    : "";
  return h(
    "div",
    { class: "forecast", role: "status" },
    h("p", {}, count(items, noun) + time + failures),
    h(
      "p",
      { class: "faint" },
      "This is modelled from the machine's measured rates. Chats go ahead of a job, and make it later.",
    ),
    h(
      "div",
      { class: "actions" },
      button("Start now", "start", { class: "primary" }),
      button("Start tonight", "startTonight"),
      h(
        "label",
        { class: "inline" },
        "at",
        h("input", { name: "at", type: "time", value: TONIGHT, "aria-label": "Start at" }),
      ),
    ),
  );
}
