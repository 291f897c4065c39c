// The pieces that pages are made of.

import { address } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, dateTime, shortId } from "./format.js";

const TONES = {
  good: ["succeeded", "ready", "free", "healthy", "best"],
  bad: ["failed", "unreachable", "disabled"],
  warn: ["queued", "paused", "stopping", "drained", "outside"],
  busy: ["starting", "running", "held", "arriving"],
};

export const tone = (word) => `tone-${Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "idle"}`;

export const badge = (word) => h("span", { class: `badge ${tone(word)}` }, word);

export const muted = (...text) => h("span", { class: "muted" }, text);

/** The server marks names in its messages with backticks. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const time = (moment) => moment && h("time", { datetime: moment, title: dateTime(moment) }, ago(moment));

/** `section` is "jobs", "models" or "datasets". */
export const link = (section, id, name) => h("a", { href: `#/${section}/${id}` }, name || shortId(id));

export const card = (title, ...content) => h("section", { class: "card" }, title && h("h2", {}, title), content);

export const heading = (title, badges, ...controls) =>
  h("div", { class: "title" }, h("h1", {}, title), badges, h("div", { class: "toolbar" }, controls));

export const notice = (kind, title, ...content) =>
  h("div", { class: `notice tone-${kind}` }, title && h("h2", {}, title), content);

/** What a page shows in place of nothing: what to do next. */
export const empty = (title, advice, command) =>
  h(
    "div",
    { class: "empty" },
    h("h2", {}, title),
    h("p", { class: "muted" }, advice),
    command && h("pre", {}, command),
  );

/** Label and value pairs; those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value === 0 || (value && value.length !== 0));
  return h(
    "dl",
    { class: "facts" },
    known.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );
}

/** A column is `{title, cell(row), kind}`; one that is false is left out. */
export function table(allColumns, rows, { key = (row) => row.id, short = false } = {}) {
  const columns = allColumns.filter(Boolean);
  const title = (column) => column.title ?? h("span", { class: "unseen" }, column.unseenTitle);
  const line = (row) =>
    h(
      "tr",
      { "data-key": key(row) },
      columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row))),
    );
  return h(
    "div",
    { class: short ? "scroll short" : "scroll" },
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          columns.map((column) => h("th", { class: column.kind, scope: "col" }, title(column))),
        ),
      ),
      h("tbody", {}, rows.map(line)),
    ),
  );
}

/** `owner` is the path of a job or dataset, and the rest is the first page of its files. */
export function fileTable(owner, { files, skipped, next }) {
  const download = (file) => h("a", { href: address(`${owner}/files/${file.path}`), download: true }, file.path);
  const columns = [
    { title: "File", cell: download, kind: "wraps" },
    { title: "Size", cell: (file) => bytes(file.size), kind: "right" },
    { title: "Written", cell: (file) => time(file.modified_at), kind: "right wide-only" },
  ];
  return [
    table(columns, files, { key: (file) => file.path, short: true }),
    ...skipped.map(({ path, message }) => h("p", { class: "muted" }, `${path} cannot be downloaded: ${message}.`)),
    next !== null && h("p", { class: "muted" }, "There are more files than these."),
  ];
}

/** Resolves to whether the reader agreed. */
export function confirm(question, consequence, verb) {
  const answer = (value, text, kind) => h("button", { class: kind, onclick: () => dialog.close(value) }, text);
  const dialog = h(
    "dialog",
    { "aria-label": question },
    h("h2", {}, question),
    h("p", {}, consequence),
    h("div", { class: "toolbar" }, answer("", "Go back"), answer("yes", verb, "danger")),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
