import { get } from "../api.js";
import { Charts } from "../chart.js";
import { h, update } from "../dom.js";
import { number, shortId } from "../format.js";
import { curvesOf, hasEnded, jobName, runTime } from "../job-facts.js";
import { badge, card, empty, heading, link, table } from "../widgets.js";

/** One for each colour. */
export const MOST_COMPARED = 8;

export function comparePage(page) {
  const ids = [...new Set((page.query.get("jobs") ?? "").split(",").filter(Boolean))].slice(0, MOST_COMPARED);
  const [top, charts, none] = [page.slot(), new Charts(), h("div")];
  page.setTitle("Compare");
  update(top, heading("Compare"));
  if (!ids.length) return page.element.append(card(null, empty("No jobs chosen", "Tick some in the list of jobs.")));
  page.element.append(card(null, charts.element, none));
  const list = page.slot();

  page.keepDoing(async () => {
    const load = async (id, color) => {
      const [job, metrics] = await Promise.all([get(`jobs/${id}`), get(`jobs/${id}/metrics`)]);
      return { ...job, color, curves: curvesOf(metrics), settings: new Map(flatten(job.work?.spec ?? {})) };
    };
    const jobs = await Promise.all(ids.map(load));
    const label = (job) =>
      jobName(job) +
      (jobs.some((other) => other !== job && jobName(other) === jobName(job)) ? ` ${shortId(job.id)}` : "");
    const metrics = [...new Set(jobs.flatMap((job) => [...job.curves.keys()]))];
    const plot = (title) => {
      const having = jobs.filter((job) => job.curves.has(title));
      const series = having.map((job) => ({
        name: label(job),
        color: job.color,
        points: job.curves.get(title).points,
      }));
      return { title, axis: [...new Set(having.map((job) => job.curves.get(title).axis))].join(" or "), series };
    };
    charts.show(metrics.map(plot));
    update(
      none,
      !metrics.length && empty("No curves", "A job gets curves from TensorBoard event files or status.json in its folder."),
    );

    const keys = [...new Set(jobs.flatMap((job) => [...job.settings.keys()]))];
    const differing = keys.filter((key) => jobs.some((job) => job.settings.get(key) !== jobs[0].settings.get(key)));
    const columns = [
      {
        title: "Job",
        cell: (job) => [h("span", { class: `swatch series-${job.color}` }), link("jobs", job.id, label(job))],
      },
      { title: "State", cell: (job) => badge(job.state) },
      { title: "Time", cell: runTime, kind: "right" },
      ...metrics.map((name) => ({ title: name, cell: (job) => number(job.curves.get(name)?.latest), kind: "right" })),
      ...differing.map((key) => ({ title: key, cell: (job) => job.settings.get(key) ?? "–", kind: "right" })),
    ];
    update(list, card("Latest values, and where the specs differ", table(columns, jobs)));
    return jobs.every(hasEnded);
  });
}

/** Dotted keys with their values as text. */
function flatten(spec, prefix = "") {
  return Object.entries(spec).flatMap(([key, value]) => {
    if (value?.constructor === Object) return flatten(value, `${prefix}${key}.`);
    return [[prefix + key, Array.isArray(value) ? JSON.stringify(value) : number(value)]];
  });
}
