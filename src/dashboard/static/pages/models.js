import { get } from "../api.js";
import { h, update } from "../dom.js";
import { shortId } from "../format.js";
import { jobTable, userNames } from "../job-facts.js";
import { badge, card, empty, facts, heading, link, table, time } from "../widgets.js";
import { deleteButton } from "./datasets.js";

export function modelsPage(page) {
  let builtIn;
  page.keepDoing(async () => {
    const [{ models }, owners] = await Promise.all([get("models"), userNames()]);
    builtIn ??= (await get("models", { built_in: true })).models;
    const always = [
      {
        title: "Model",
        cell: (model) => link("models", model.id, model.built_in?.ngc_path ?? model.name),
        kind: "wraps",
      },
      { title: "Network", cell: (model) => model.network },
      { title: "Release", cell: (model) => model.release, kind: "wide-only" },
    ];
    const columns = [
      ...always,
      owners.size > 1 && { title: "User", cell: (model) => owners.get(model.owner), kind: "wide-only" },
      { title: "Created", cell: (model) => time(model.created_at), kind: "right wide-only" },
    ];
    const example = "taod models create pets --train pets-train --eval pets-val";
    const advice = empty("No models yet", "A model is a network and the datasets to train it on.", example);
    update(
      page.element,
      heading("Models"),
      card(null, models.length ? table(columns, models) : advice),
      builtIn.length > 0 &&
        h(
          "details",
          { class: "card" },
          h("summary", {}, `${builtIn.length} pretrained models`),
          table(always, builtIn),
        ),
    );
  }, 10_000);
}

export function modelPage(page) {
  page.keepDoing(async () => {
    const [model, { datasets }] = await Promise.all([get(`models/${page.id}`), get("datasets")]);
    const { jobs } = await get("jobs", { model: page.id });
    const name = model.name || shortId(model.id);
    page.setTitle(name);
    const links = (section, ids) =>
      ids
        .filter(Boolean)
        .map((id, index) => [index > 0 && ", ", link(section, id, datasets.find((set) => set.id === id)?.name)]);
    const advice = model.built_in
      ? empty(
          "Pretrained weights",
          "Start a model of your own from them.",
          `taod models create NAME --network ${model.network} --pretrained ${shortId(model.id)}`,
        )
      : empty("No jobs yet", "Train it.", `taod submit --model ${shortId(model.id)} --action train -f`);
    update(
      page.element,
      heading(
        name,
        model.public && badge("public"),
        deleteButton(page, "model", model, "All its jobs and their results"),
      ),
      card(
        null,
        model.description && h("p", {}, model.description),
        facts([
          ["Network", model.network],
          ["Release", model.release],
          ["Trained on", links("datasets", model.train_datasets)],
          ["Evaluated on", links("datasets", [model.eval_dataset])],
          ["Inference on", links("datasets", [model.inference_dataset])],
          ["Calibrated on", links("datasets", [model.calibration_dataset])],
          ["Starts from", links("models", model.pretrained)],
          ["Actions", model.actions.join(", ")],
          ["Id", h("code", {}, model.id)],
        ]),
      ),
      jobs.length ? card("Jobs", jobTable(jobs)) : card(null, advice),
    );
  });
}
