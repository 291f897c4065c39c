// The part of a job's page that only a hyperparameter search has.

import { Charts } from "../chart.js";
import { h, update } from "../dom.js";
import { number } from "../format.js";
import { badge, card, facts, link, table } from "../widgets.js";
import { MOST_COMPARED } from "./compare.js";

const shown = (value) => (typeof value === "number" ? number(value) : JSON.stringify(value)?.replace(/^"|"$/g, ""));

export class SearchView {
  #summary = h("div", { class: "search-summary" });
  #charts = new Charts();
  #trials = h("div");
  element = h("div", { hidden: true }, card("Search", this.#summary, this.#charts.element), this.#trials);

  show({ search }) {
    this.element.hidden = !search;
    if (!search) return;
    const { algorithm, metric, goal, best, trials } = search;
    const worse = (a, b) => (goal === "min" ? a - b : b - a);
    const scored = trials.filter((trial) => trial.value != null);
    const succeeded = trials.filter((trial) => trial.state === "succeeded");
    update(
      this.#summary,
      facts([
        ["Algorithm", algorithm],
        ["Goal", metric && `${goal === "min" ? "lowest" : "highest"} ${metric}`],
        metric
          ? ["Trials with a result", `${scored.length} of ${search.max_trials}`]
          : ["Trials that succeeded", `${succeeded.length} of ${search.max_trials}`],
        ["Best", best && link("jobs", best.job, number(best.value))],
        ...Object.entries(best?.params ?? {}).map(([name, value]) => [`Best ${name}`, shown(value)]),
      ]),
    );

    const points = scored.map((trial) => ({ x: trial.number, value: trial.value }));
    let record = points[0]?.value;
    const records = points.map(({ x, value }) => ({ x, value: (record = worse(value, record) < 0 ? value : record) }));
    const series = [
      { name: "best so far", points: records, style: "steps" },
      { name: "trial", points, style: "dots" },
    ];
    this.#charts.show(points.length ? [{ title: metric, axis: "trial", series }] : []);

    const parameters = [...new Set(trials.flatMap((trial) => Object.keys(trial.params)))];
    const columns = [
      { title: "Trial", cell: (trial) => link("jobs", trial.job, `Trial ${trial.number}`) },
      { title: "State", cell: (trial) => [badge(trial.state), " ", trial.job === best?.job && badge("best")] },
      ...(metric ? [{ title: metric, cell: (trial) => number(trial.value), kind: "right" }] : []),
      ...parameters.map((name) => ({ title: name, cell: (trial) => shown(trial.params[name]), kind: "right" })),
    ];
    const leaders = scored.sort((a, b) => worse(a.value, b.value)).slice(0, MOST_COMPARED);
    const compare = h(
      "a",
      { href: `#/compare?jobs=${leaders.map((trial) => trial.job)}` },
      `Compare the best ${leaders.length}`,
    );
    const list = table(columns, trials, { key: (trial) => trial.job, short: true });
    update(this.#trials, trials.length > 0 && card("Trials", list, leaders.length > 1 && h("p", {}, compare)));
  }
}
