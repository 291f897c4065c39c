import { get, send } from "../api.js";
import { h, update } from "../dom.js";
import { badge, card, facts, heading, link, muted, notice, tone } from "../widgets.js";

export function poolsPage(page) {
  page.keepDoing(async () => {
    const [{ pools }, { jobs }] = await Promise.all([
      get("pools"),
      get("jobs", { state: "starting,running,stopping", limit: 1000 }),
    ]);
    const names = new Map(jobs.map((job) => [job.id, job.name]));
    update(
      page.element,
      heading("Pools"),
      pools.map((pool) => poolCard(page, pool, names)),
    );
  });
}

function drainButton(page, pool, device) {
  const [verb, label] = (device ?? pool).drained ? ["undrain", "Put back"] : ["drain", "Drain"];
  const onclick = page.action(() => send("POST", `pools/${pool.name}/${verb}`, { device: device?.id }));
  const title = verb === "drain" ? "Start nothing new here; what is running goes on" : "Put it back in service";
  return page.user.admin && h("button", { onclick, title, "aria-label": `${label} ${device?.id ?? pool.name}` }, label);
}

function poolCard(page, pool, names) {
  const types = Object.entries(pool.gpu_types);
  const total = types.reduce((sum, [, gpus]) => sum + gpus, 0);
  const jobs = (count, state) => h("a", { href: `#/jobs?${new URLSearchParams({ pool: pool.name, state })}` }, count);
  const health = pool.health.ok ? (pool.drained ? "drained" : "healthy") : "unreachable";
  return card(
    null,
    h(
      "div",
      { class: "title" },
      h("h2", {}, pool.name),
      badge(health),
      pool.default && badge("default"),
      h("div", { class: "toolbar" }, drainButton(page, pool)),
    ),
    pool.health.problem && notice("bad", null, pool.health.problem),
    pool.drained && notice("warn", null, `Nothing new starts here: ${pool.drained}`),
    facts([
      ["Executor", pool.executor],
      ["GPUs in use", total ? `${pool.gpus_in_use} of ${total}` : "It has none"],
      ["Running", jobs(pool.running, "running")],
      ["Queued", jobs(pool.queued, "queued")],
      ["Types", types.map(([type, gpus]) => `${gpus} × ${type}`).join(", ")],
    ]),
    pool.devices.length > 0 &&
      h(
        "ul",
        { class: "devices" },
        pool.devices.map((device) => deviceTile(page, pool, device, names)),
      ),
  );
}

function deviceTile(page, pool, device, names) {
  const holder = {
    held: device.job ? [`${device.user}: `, link("jobs", device.job, names.get(device.job))] : "Another user’s job",
    outside: device.processes || "A process that is not a job",
  }[device.state];
  return h(
    "li",
    { class: tone(device.state), "data-key": device.id },
    h("b", {}, device.type ?? "GPU", device.mig && muted(" MIG slice")),
    h("code", { class: "muted", title: device.id }, device.id),
    h("div", { class: "holder" }, badge(device.state), h("span", {}, holder), drainButton(page, pool, device)),
    device.drained && h("span", { class: "muted", title: device.drained }, device.drained),
  );
}
