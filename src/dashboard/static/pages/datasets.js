import { get, send } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, shortId } from "../format.js";
import { jobTable, userNames } from "../job-facts.js";
import { badge, card, confirm, empty, facts, heading, link, notice, prose, table, time } from "../widgets.js";

const MOST_CLASSES = 1000;

export function datasetsPage(page) {
  page.keepDoing(async () => {
    const [{ datasets }, owners] = await Promise.all([get("datasets"), userNames()]);
    const columns = [
      { title: "Dataset", cell: (set) => link("datasets", set.id, set.name), kind: "wraps" },
      { title: "State", cell: (set) => [badge(set.state), " ", set.public && badge("public")] },
      { title: "Type", cell: (set) => set.type, kind: "wide-only" },
      { title: "Format", cell: (set) => set.format, kind: "wide-only" },
      owners.size > 1 && { title: "User", cell: (set) => owners.get(set.owner), kind: "wide-only" },
      { title: "Changed", cell: (set) => time(set.updated_at), kind: "right" },
    ];
    const advice = empty(
      "No datasets yet",
      "Upload a folder or an archive.",
      "taod upload ./pets --type image_classification",
    );
    update(page.element, heading("Datasets"), card(null, datasets.length ? table(columns, datasets) : advice));
  }, 5000);
}

export function datasetPage(page) {
  const path = `datasets/${page.id}`;
  let summary, summarised;
  page.keepDoing(async () => {
    const [dataset, { jobs }] = await Promise.all([get(path), get("jobs", { dataset: page.id })]);
    // Counting walks every file, so it is done only when they have changed.
    if (summarised !== dataset.updated_at) summary = await get(`${path}/summary`);
    summarised = dataset.updated_at;
    const name = dataset.name || shortId(dataset.id);
    page.setTitle(name);
    const upload = `taod upload FOLDER --dataset ${shortId(dataset.id)}`;
    update(
      page.element,
      heading(
        name,
        [badge(dataset.state), dataset.public && badge("public")],
        deleteButton(page, "dataset", dataset, "Its files"),
      ),
      dataset.failure && notice("bad", "Why its pull failed", h("p", {}, prose(dataset.failure.message))),
      card(
        null,
        dataset.description && h("p", {}, dataset.description),
        facts([
          ["Type", dataset.type],
          ["Format", dataset.format],
          ["Source", dataset.source],
          ["Files", summary.files.toLocaleString("en")],
          ["Images", summary.images > 0 && summary.images.toLocaleString("en")],
          ["Size", bytes(summary.bytes)],
          ["Actions", dataset.actions.join(", ")],
          ["Changed", time(dataset.updated_at)],
          ["Id", h("code", {}, dataset.id)],
        ]),
      ),
      dataset.state === "empty" && card(null, empty("It has no files yet", "Add a folder or an archive.", upload)),
      summary.classes.length > 0 && classCard(summary.classes),
      jobs.length > 0 && card("Jobs", jobTable(jobs)),
    );
  }, 5000);
}

/** For a dataset or a model. */
export function deleteButton(page, kind, thing, contents) {
  const remove = async () => {
    const question = `Delete ${thing.name || shortId(thing.id)}?`;
    if (!(await confirm(question, `${contents} are deleted for good.`, `Delete ${kind}`))) return;
    await send("DELETE", `${kind}s/${thing.id}`);
    location.hash = `#/${kind}s`;
  };
  const mayDelete = !thing.read_only && (page.user.admin || page.user.id === thing.owner);
  return mayDelete && h("button", { class: "danger", onclick: page.action(remove) }, "Delete");
}

function classCard(classes) {
  const shown = classes.slice(0, MOST_CLASSES);
  const isCounted = classes[0].images !== null;
  const max = Math.max(1, ...shown.map((one) => one.images));
  const columns = [
    { title: "Class", cell: (one) => one.name, kind: "wraps" },
    isCounted && {
      unseenTitle: "Bar",
      cell: (one) => h("progress", { value: one.images, max, "aria-label": one.name }),
      kind: "bar",
    },
    isCounted && { title: "Images", cell: (one) => one.images.toLocaleString("en"), kind: "right" },
  ];
  const title =
    count(classes.length, "class", "classes") +
    (shown.length < classes.length ? `, of which the first ${shown.length}` : "");
  return card(title, table(columns, shown, { key: (one) => one.name }));
}
