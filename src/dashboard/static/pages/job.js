import { address, get, request, send } from "../api.js";
import { Charts } from "../chart.js";
import { h, update } from "../dom.js";
import { count, dateTime, duration, number } from "../format.js";
import { causeOf, curvesOf, gpuCount, hasEnded, jobName, position, runTime, userNames } from "../job-facts.js";
import { LogView } from "../log-view.js";
import {
  badge,
  card,
  confirm,
  facts,
  fileTable,
  heading,
  link,
  muted,
  notice,
  prose,
  table,
  time,
} from "../widgets.js";
import { SearchView } from "./search.js";

const FIRST_LINES = 100_000;
const MOST_FILES = 500;
const FILES_REFRESH_MS = 10_000;
const MOST_CLASSES = 200;

export function jobPage(page) {
  const path = `jobs/${page.id}`;
  const [top, search, charts] = [page.slot(), new SearchView(), new Charts()];
  const log = new LogView(
    h("a", { class: "button", href: address(`${path}/logs`), download: `${page.id}.log` }, "Download"),
  );
  const curves = card("Curves", charts.element);
  const [timeline, files, classes, plan] = [h("div"), h("div"), h("div"), h("div")];
  const body = h("div", { hidden: true }, search.element, curves, card("Log", log.element));
  body.append(h("div", { class: "columns" }, h("div", {}, timeline, classes), files), plan);
  page.element.append(body);

  let [job, names, stage, filesRead] = [null, null, null, 0];
  let isLogWhole = false;

  page.keepDoing(async () => {
    job = await get(path);
    names ??= await namesFor(job);
    page.setTitle(`${jobName(job)} (${job.state})`);
    update(top, header(page, job), explanation(job), overview(job, names));
    search.show(job);

    const newStage = `${job.state} ${job.attempts}`;
    const hasMoved = newStage !== stage;
    if (hasMoved || !hasEnded(job)) {
      const [metrics, { events }] = await Promise.all([get(`${path}/metrics`), get(`${path}/events`)]);
      const plots = plotsOf(metrics);
      curves.hidden = plots.length === 0;
      curves.firstChild.textContent = job.search ? "Curves of the best trial" : "Curves";
      charts.show(plots);
      update(classes, Object.entries(metrics.categorical).map(classCard));
      update(timeline, card("Timeline", timelineTable(events)));
    }
    body.hidden = false;
    if (hasMoved || (!hasEnded(job) && Date.now() - filesRead > FILES_REFRESH_MS)) {
      const listing = get(`${path}/files`, { limit: MOST_FILES });
      update(files, await listing.then((reply) => filesCard(path, reply), problemCard("Files")));
      filesRead = Date.now();
    }
    if (hasMoved) {
      if (!job.search) update(plan, await get(`${path}/plan`).then(planCard, problemCard("Launch plan")));
      isLogWhole = false;
    }
    stage = newStage;
  });

  const stream = { offset: null, decoder: new TextDecoder() };
  page.keepDoing(async () => {
    if (isLogWhole) return;
    isLogWhole = true;
    try {
      await readLog(path, stream, log, page.signal);
      isLogWhole &&= job !== null && hasEnded(job);
    } catch {
      // The loop above reports a server that is away; this one goes on from its offset.
      isLogWhole = false;
    }
  });
}

/** Follows the log until the job ends or the tab is hidden: a browser has only six connections to a server. */
async function readLog(path, stream, log, leaving) {
  const hidden = new AbortController();
  const signal = AbortSignal.any([leaving, hidden.signal]);
  document.addEventListener("visibilitychange", () => hidden.abort(), { signal });
  try {
    const start = stream.offset === null ? { tail: FIRST_LINES } : { offset: stream.offset };
    const response = await request("GET", `${path}/logs`, { query: { follow: true, ...start }, signal });
    const offset = Number(response.headers.get("X-Log-Offset"));
    if (stream.offset === null && offset > 0) log.write("\x1b[2m(Earlier lines are in the download.)\x1b[0m\n");
    stream.offset = offset;
    const reader = response.body.getReader();
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      stream.offset += part.value.length;
      log.write(stream.decoder.decode(part.value, { stream: true }));
    }
  } finally {
    hidden.abort();
  }
}

async function namesFor(job) {
  const nameOf = (section, id) =>
    id &&
    get(`${section}/${id}`).then(
      (thing) => thing.name,
      () => null,
    );
  const [users, model, dataset, after] = await Promise.all([
    userNames(),
    nameOf("models", job.model),
    nameOf("datasets", job.dataset),
    nameOf("jobs", job.after),
  ]);
  return { owner: users.get(job.owner), model, dataset, after };
}

function header(page, job) {
  const button = (label, deed, kind) =>
    h("button", { class: kind, "data-key": label, onclick: page.action(deed) }, label);
  const order = (verb) => send("POST", `jobs/${job.id}/${verb}`);
  const cancel = async () => {
    if (
      await confirm(`Cancel ${jobName(job)}?`, "Its processes are stopped. Its log and files are kept.", "Cancel job")
    ) {
      await order("cancel");
    }
  };
  const remove = async () => {
    if (await confirm(`Delete ${jobName(job)}?`, "Its log and files are deleted for good.", "Delete job")) {
      await send("DELETE", `jobs/${job.id}`);
      location.hash = "#/jobs";
    }
  };
  const mayChange = page.user.admin || page.user.id === job.owner;
  return heading(
    jobName(job),
    h("span", { role: "status" }, badge(job.state)),
    mayChange && [
      ["queued", "starting", "running"].includes(job.state) && button("Pause", () => order("pause")),
      ["paused", "failed", "canceled"].includes(job.state) && button("Resume", () => order("resume")),
      hasEnded(job) ? button("Delete", remove, "danger") : button("Cancel", cancel, "danger"),
    ],
  );
}

function explanation(job) {
  const { failure, waiting, preparing, sending, silent_seconds } = job;
  if (failure) {
    const evidence = failure.evidence && h("pre", {}, failure.evidence);
    return notice("bad", `Why it failed: ${causeOf(job)}`, evidence, h("p", {}, prose(failure.remedy)));
  }
  if (waiting)
    return notice(
      "warn",
      "Why it waits",
      h("p", {}, prose(waiting.reason), " ", muted(`(number ${waiting.position} in the queue)`)),
    );
  if (preparing) return notice("busy", "Getting ready", h("p", {}, preparing));
  if (sending) return notice("busy", "Finishing", h("p", {}, sending));
  return (
    silent_seconds && notice("warn", "No output", h("p", {}, `It has logged nothing for ${duration(silent_seconds)}.`))
  );
}

function overview(job, names) {
  const at = position(job);
  const related = (section, id, name) => id && link(section, id, name);
  return card(
    null,
    facts([
      ["Network", job.work?.network],
      ["Action", job.action],
      ["Model", related("models", job.model, names.model)],
      ["Dataset", related("datasets", job.dataset, names.dataset)],
      ["After", related("jobs", job.after, names.after)],
      ["Search", job.trial && link("jobs", job.trial.search, `trial ${job.trial.number}`)],
      ["Command", job.work?.command && h("code", {}, abridged(commandLine(job.work.command)))],
      [
        "Commit",
        job.work?.project?.commit && [
          h("code", {}, job.work.project.commit.slice(0, 12)),
          job.work.project.changed ? " with changes" : "",
        ],
      ],
      ["User", names.owner],
      ["Pool", job.pool],
      [
        "GPUs",
        job.devices.length ? [gpuCount(job), " ", muted(`(${abridged(job.devices.join(", "))})`)] : gpuCount(job),
      ],
      ["Submitted", time(job.created_at)],
      ["Time", runTime(job)],
      ["Attempts", job.attempts > 1 && job.attempts],
      ["Exit code", job.exit_code],
      ["Id", h("code", {}, job.id)],
    ]),
    at &&
      h(
        "div",
        { class: "progress" },
        h("p", {}, at.text),
        at.share !== null && h("progress", { value: at.share, "aria-label": "Progress" }),
      ),
  );
}

const abridged = (text) => (text.length > 80 ? `${text.slice(0, 80)}…` : text);

const commandLine = (argv) =>
  argv.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

/** `train_loss` and `val_loss` share a chart, since the gap between them is what one looks for. */
function plotsOf(metrics) {
  const plots = new Map();
  for (const [name, { axis, points }] of curvesOf(metrics)) {
    const title = name.replace(/^(train(ing)?|val(idation)?|test)[_ /](?=.)/, "");
    if (!plots.has(title)) plots.set(title, { title, axis, series: [] });
    plots.get(title).series.push({ name, points, color: name.startsWith("val") ? 1 : undefined });
  }
  return [...plots.values()];
}

function classCard([metric, values]) {
  const rows = Object.entries(values).slice(0, MOST_CLASSES);
  const max = Math.max(1, ...rows.map(([, value]) => value));
  const columns = [
    { title: "Class", cell: ([name]) => name, kind: "wraps" },
    { unseenTitle: "Bar", cell: ([name, value]) => h("progress", { value, max, "aria-label": name }), kind: "bar" },
    { title: "Value", cell: ([, value]) => number(value), kind: "right" },
  ];
  return card(`${metric} by class`, table(columns, rows, { key: ([name]) => name, short: true }));
}

function timelineTable(events) {
  const columns = [
    { title: "When", cell: (event) => dateTime(event.at) },
    { title: "State", cell: (event) => badge(event.state) },
    { title: "What happened", cell: (event) => event.message, kind: "wraps" },
  ];
  return table(columns, events, { key: () => null, short: true });
}

function filesCard(path, listing) {
  const { files, skipped, next } = listing;
  if (!files.length && !skipped.length)
    return card("Files", h("p", { class: "muted" }, "What the job writes into its folder appears here."));
  const all = h(
    "a",
    { href: address(`${path}/archive`), download: true },
    `Download ${next ? "all files" : count(files.length, "file")} as one archive`,
  );
  return card("Files", fileTable(path, listing), h("p", {}, all));
}

function planCard(plan) {
  const parts = [
    [`Command line (${plan.runtime})`, commandLine(plan.argv)],
    ["Image", plan.image],
    [
      "Environment",
      Object.entries(plan.env)
        .map(([name, value]) => `${name}=${value}`)
        .join("\n"),
    ],
    ["Spec", plan.spec_text],
    ["Batch script", plan.batch_script],
    ["Manifest", plan.manifest && JSON.stringify(plan.manifest, null, 2)],
  ];
  const shown = parts
    .filter(([, text]) => text)
    .map(([title, text]) => [h("p", { class: "muted" }, title), h("pre", {}, text)]);
  return h("details", { class: "card" }, h("summary", {}, "Launch plan"), shown);
}

/** A part that the server refuses leaves the rest of the page standing. */
const problemCard = (title) => (error) => {
  if (!error.status || error.status === 503) throw error;
  return card(title, h("p", { class: "muted" }, error.message));
};
