import { get } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { jobName, jobTable, userNames } from "../job-facts.js";
import { card, empty, heading } from "../widgets.js";
import { MOST_COMPARED } from "./compare.js";

const PAGE_SIZE = 100;
const LARGEST_PAGE = 1000;
const STATES = [
  ["queued,starting,running,stopping", "Active"],
  ["running", "Running"],
  ["queued", "Queued"],
  ["paused", "Paused"],
  ["succeeded", "Succeeded"],
  ["failed", "Failed"],
  ["canceled", "Canceled"],
];

export function jobsPage(page) {
  const [top, controls, list] = [page.slot(), page.slot(), page.slot()];
  const chosen = new Set();
  let [limit, pools, owners, reply] = [PAGE_SIZE, [], null, null];

  // Filters live in the address, so that a view can be shared and Back returns to it.
  function setFilter(name, value) {
    if (value) page.query.set(name, value);
    else page.query.delete(name);
    history.replaceState(null, "", `#/jobs?${page.query}`);
    if (name === "text") draw();
    else page.refresh();
  }

  function filter(name, label, all, choices) {
    const option = ([value, text]) => h("option", { value, selected: page.query.get(name) === value }, text);
    const onchange = (event) => setFilter(name, event.target.value);
    return h("select", { "aria-label": label, "data-key": name, onchange }, [["", all], ...choices].map(option));
  }

  function tick(job) {
    const onchange = (event) => {
      chosen[event.target.checked ? "add" : "delete"](job.id);
      draw();
    };
    const [checked, isFull] = [chosen.has(job.id), chosen.size >= MOST_COMPARED];
    return h("input", {
      type: "checkbox",
      "aria-label": `Compare ${jobName(job)}`,
      checked,
      disabled: isFull && !checked,
      onchange,
    });
  }

  function draw() {
    const text = page.query.get("text") ?? "";
    const compare = () => (location.hash = `#/compare?jobs=${[...chosen]}`);
    const label = chosen.size ? `Compare ${count(chosen.size, "job")}` : "Tick jobs to compare";
    update(top, heading("Jobs", null, h("button", { disabled: chosen.size < 2, onclick: compare }, label)));
    const oninput = (event) => setFilter("text", event.target.value);
    update(
      controls,
      h(
        "div",
        { class: "toolbar" },
        h("input", { type: "search", placeholder: "Name or id", "aria-label": "Name or id", value: text, oninput }),
        filter("state", "State", "Any state", STATES),
        pools.length > 1 &&
          filter(
            "pool",
            "Pool",
            "Any pool",
            pools.map(({ name }) => [name, name]),
          ),
        owners?.size > 1 && filter("owner", "User", "Any user", [...owners]),
      ),
    );
    if (reply) update(list, card(null, results(text.toLowerCase())));
  }

  function results(text) {
    const jobs = reply.jobs.filter((job) => jobName(job).toLowerCase().includes(text) || job.id.startsWith(text));
    const showMore = () => {
      limit += PAGE_SIZE * 2;
      page.refresh();
    };
    const more = reply.next && h("p", {}, h("button", { onclick: showMore }, "Look at older jobs"));
    if (jobs.length)
      return [jobTable(jobs, { owners, first: { unseenTitle: "Compare", cell: tick, kind: "narrow" } }), more];
    if (String(page.query)) return [empty("No job fits", "Clear a filter to see more."), more];
    return empty(
      "No jobs yet",
      "Submit one from a terminal, and it appears here at once.",
      "taod submit -f -- echo hello",
    );
  }

  draw();
  page.keepDoing(async () => {
    if (!owners) [{ pools }, owners] = await Promise.all([get("pools"), userNames()]);
    const filters = Object.fromEntries(["state", "pool", "owner"].map((name) => [name, page.query.get(name)]));
    const jobs = [];
    let next;
    do {
      const part = await get("jobs", { ...filters, limit: Math.min(limit - jobs.length, LARGEST_PAGE), cursor: next });
      jobs.push(...part.jobs);
      next = part.next;
    } while (next && jobs.length < limit);
    reply = { jobs, next };
    draw();
  });
}
