// The list of jobs, and one job from its files to its result.

import { getFile, look, post, Refusal, remember, remove, repeat } from "./api.js";
import { announce, button, byId, confirmThat, delegate, h, messageOf, patch, problem, saveFile } from "./dom.js";
import { OrderForm } from "./order.js";
import { Review } from "./review.js";
import { count, duration, figure, moment, sentence } from "./words.js";

/**
 * @typedef {{id: string, name: string, files: number, created: number, start_at: number, state: string, order: import("./order.js").Order,
 *   forecast: {seconds: number | null, will_fail: number} | null, items: number, done: number, failed: number, reviewable: number,
 *   error: string | null, active: boolean, share: number, seconds_left?: number | null}} Job
 */

/** Empty for the list. */
let openId = "";
/** @type {Job[] | null} */
let listed = null;
/** @type {Job | null} */
let job = null;
/** @type {OrderForm | null} */
let form = null;
/** @type {Review | null} */
let review = null;
let complaint = "";
let uploading = 0;
/** Counts changes, so that a look that was on its way does not undo one. */
let epoch = 0;

/** @param {string} id empty for the list */
export function openJobs(id) {
  openId = id;
  job = form = review = null;
  complaint = "";
  epoch += 1;
  draw();
  refresh().catch(() => {});
}

async function refresh() {
  if (byId("jobs").hidden) return;
  const asked = epoch;
  try {
    const fresh = await look(openId ? `app/jobs/${openId}` : "app/jobs");
    if (asked !== epoch) return;
    if (openId) take(fresh);
    else listed = fresh.jobs;
    draw();
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) complain(error.message);
    throw error;
  }
}

/** @param {Job} fresh */
function take(fresh) {
  if (fresh.id !== openId) return;
  if (job && job.state !== fresh.state) announce(standing(fresh));
  const hasNewRows = fresh.reviewable !== (job?.reviewable ?? 0);
  job = fresh;
  if (fresh.state !== "draft") form = null;
  else if (!form) (form = new OrderForm(fresh, draw)).look().catch(fail);
  if (hasNewRows) (review = new Review(fresh, draw)).begin().catch(fail);
}

/** @param {string} message */
function complain(message) {
  complaint = message;
  draw();
  byId("jobs").querySelector(".complaint")?.scrollIntoView({ block: "nearest" });
}

/** @param {unknown} error */
const fail = (error) => complain(messageOf(error));

/** @param {Promise<Job>} changing */
async function apply(changing) {
  complaint = "";
  epoch += 1;
  take(await changing);
  epoch += 1;
  draw();
  if (document.activeElement === document.body) byId("jobs").querySelector("h2").focus();
}

/** @param {File[]} files */
export async function createJob(files) {
  if (files.length === 0 || uploading > 0) return;
  const data = new FormData();
  for (const file of files) data.append("file", file, file.name);
  uploading = files.length;
  complain("");
  try {
    location.hash = `#jobs/${(await post("jobs", data)).id}`;
  } catch (error) {
    fail(error);
  }
  uploading = 0;
  draw();
}

/** @param {Job} job */
const titleOf = ({ name, files }) => (files > 1 ? `${name} and ${figure(files - 1)} more` : name);

/** @param {Job} job */
function standing({ state, start_at: start, done, items, failed, active, seconds_left: left }) {
  const soFar = `${figure(done)} of ${figure(items)} done`;
  if (state === "draft") return "Not started.";
  if (state === "done")
    return `Finished: ${count(items, "row")}${failed ? `, of which ${figure(failed)} failed` : ""}.`;
  if (state === "waiting") return 1000 * start > Date.now() ? `Starts at ${moment(start)}.` : "Waiting for its turn.";
  if (state !== "running") return `${sentence(state)}${active ? ", and saving its rows" : ""}: ${soFar}.`;
  if (!byId("offline").hidden) return `Waiting for the server: ${soFar}.`;
  return `Running: ${soFar}${left == null ? "" : `, about ${duration(left)} left`}.`;
}

/** @param {Job} job */
const bar = (job) =>
  !["draft", "done"].includes(job.state) && h("progress", { value: job.share, "aria-label": "Progress" });

function listScreen() {
  const entry = (/** @type {Job} */ job) =>
    h(
      "li",
      { class: "card" },
      h("h3", {}, h("a", { href: `#jobs/${job.id}` }, titleOf(job))),
      h("p", {}, `${standing(job)} `, h("span", { class: "faint" }, `Added ${moment(job.created)}`)),
      bar(job),
    );
  return [
    h("h2", { tabindex: -1 }, "Jobs"),
    h(
      "div",
      { class: "drop" },
      h(
        "p",
        {},
        uploading > 0
          ? `Sending ${count(uploading, "file")}…`
          : "Drop a spreadsheet here to label its rows, or some papers to fill a table from them.",
      ),
      button("Choose files", "pick", { class: "primary" }),
      h("input", { id: "job-files", type: "file", multiple: true, hidden: true }),
    ),
    h("div", { class: "complaint" }, problem(complaint)),
    h(
      "p",
      { class: "faint" },
      "A job goes on after you close this page. Its files stay on the server's disk until you delete it.",
    ),
    h("ul", { class: "list" }, (listed ?? []).map(entry)),
  ];
}

/** @param {Job} job */
function controls(job) {
  const { state, order, reviewable, error } = job;
  const isPartial = reviewable > 0 && reviewable < job.items;
  const isOn = ["waiting", "running"].includes(state);
  const asked =
    order.labels.length > 0
      ? `Labels: ${order.labels.join(", ")}`
      : `Fields: ${order.fields.map((field) => field.replace(/:\w+$/, "")).join(", ")}`;
  return h(
    "div",
    { class: "card", "data-key": "controls" },
    h("p", { id: "standing" }, standing(job)),
    h("div", {}, bar(job), problem(sentence(error ?? ""))),
    h("p", { class: "faint" }, asked),
    h(
      "p",
      { hidden: !isPartial },
      `The review and the downloads have answers for only ${figure(reviewable)} of the rows.`,
    ),
    h(
      "div",
      { class: "actions" },
      reviewable > 0 && button("Download for Excel", "download", { class: "primary", "data-format": "xlsx" }),
      reviewable > 0 && button("Download as CSV", "download", { "data-format": "csv" }),
      isOn && button("Pause", "pause"),
      state === "paused" && button("Resume", "start"),
      state === "waiting" && 1000 * job.start_at > Date.now() && button("Start now", "start"),
      isOn || state === "paused"
        ? button("Cancel", "cancel", { class: "danger" })
        : !job.active && button("Delete", "delete", { class: "danger" }),
    ),
  );
}

function jobScreen() {
  return [
    h("p", {}, h("a", { href: "#jobs" }, "‹ All jobs")),
    h("h2", { tabindex: -1 }, job ? titleOf(job) : "Job"),
    job && (form ? form.element(job) : controls(job)),
    review?.element(),
    h("div", { class: "complaint", "data-key": "complaint" }, problem(complaint)),
    form && h("div", { class: "actions", "data-key": "discard" }, button("Delete", "delete", { class: "danger" })),
  ];
}

function draw() {
  patch(byId("jobs"), h("div", { "data-key": `job ${openId}` }, openId ? jobScreen() : listScreen()));
}

/** @type {Record<string, (element: any) => unknown>} */
const HANDLERS = {
  pick: () => byId("job-files").click(),
  async check() {
    if (!form || form.isWorking) return;
    await apply(form.check());
    byId("jobs").querySelector(".forecast")?.scrollIntoView({ block: "nearest" });
  },
  addField: () => form?.changeFields((fields) => [...fields, ":text"]),
  removeField: ({ dataset }) =>
    form?.changeFields((fields) => fields.filter((_, place) => place !== Number(dataset.place))),
  start: () => apply(post(`jobs/${openId}/start`)),
  startTonight: () => apply(post(`jobs/${openId}/start`, { at: form?.chosenTime() })),
  pause: () => apply(post(`jobs/${openId}/pause`)),
  async cancel() {
    if (await confirmThat("Cancel this job? The rows that are done stay, but it cannot be resumed.", "Cancel it"))
      await apply(post(`jobs/${openId}/cancel`));
  },
  async delete() {
    if (
      !(await confirmThat(
        "Delete this job, with its files, results and corrections? This cannot be undone.",
        "Delete it",
      ))
    )
      return;
    await remove(`jobs/${openId}`);
    remember(`order ${openId}`, null);
    listed = null;
    location.hash = "#jobs";
  },
  async download({ dataset: { format } }) {
    const name = job?.files === 1 ? job.name.replace(/\.\w+$/, "") : "documents";
    saveFile(`${name}-results.${format}`, await (await getFile(`jobs/${openId}/result`, { format })).blob());
  },
  openRow({ dataset }) {
    const opening = review?.open(Number(dataset.place));
    byId("row").scrollIntoView({ block: "nearest" });
    byId("row").querySelector("select, input, textarea").focus({ preventScroll: true });
    return opening;
  },
  step: ({ dataset }) => review?.step(Number(dataset.pages)),
  jump: ({ elements }) => review?.jumpTo(Number(elements.place.value)),
  saveRow(element) {
    complaint = "";
    return review?.save(new FormData(element).getAll("value").map(String));
  },
  uncheck: () => review?.save(null),
};

export function startJobs() {
  const root = byId("jobs");
  delegate(root, HANDLERS, complain);
  root.addEventListener("input", (/** @type {any} */ { target }) => {
    if (target.id === "job-files") createJob([...target.files]).then(() => (target.value = ""));
    else if (target.name === "only") review?.filter(target.value === "doubtful").catch(fail);
    else if (target.form?.id === "order") form?.read(target).catch(fail);
  });
  repeat(700, refresh);
}
