import { get, send } from "../api.js";
import { h, update } from "../dom.js";
import { shortId } from "../format.js";
import { badge, card, confirm, facts, heading, link, muted, notice, table, time } from "../widgets.js";

const RIGHTS = [
  ["admin", "Admin", "may see and change everything"],
  ["trusted", "Trusted", "may run any command, also where no container confines it, and may publish"],
  ["disabled", "Disabled", "none of their keys works"],
];
const LIMITS = [
  ["max_gpus", "GPUs at once"],
  ["max_queued", "Queued jobs"],
];

const roles = (user) => RIGHTS.filter(([right]) => user[right]).map(([right]) => [badge(right), " "]);

const secretNotice = (title, secret) =>
  notice("good", title, h("pre", {}, secret), h("p", {}, "Copy it now; it is not shown again."));

/** A form with one field, whose text is given to `create`. */
function creator(page, placeholder, label, create) {
  const onsubmit = page.action(async ({ target: form }) => {
    await create(form.elements.text.value.trim());
    form.reset();
  });
  const field = h("input", {
    name: "text",
    placeholder,
    "aria-label": placeholder,
    required: true,
    autocomplete: "off",
  });
  return h("form", { class: "toolbar", onsubmit }, field, h("button", { class: "primary" }, label));
}

export function usersPage(page) {
  const [top, secret, list] = [page.slot(), page.slot(), page.slot()];
  const add = async (name) =>
    update(secret, secretNotice(`The key of ${name}`, (await send("POST", "users", { name })).key));
  update(top, heading("Users", null, page.user.admin && creator(page, "New user’s name", "Add user", add)));
  page.keepDoing(async () => {
    const columns = [
      { title: "User", cell: (user) => link("users", user.id, user.name), kind: "wraps" },
      { title: "Rights", cell: roles },
      ...LIMITS.map(([limit, title]) => ({
        title,
        cell: (user) => user[limit] ?? muted("default"),
        kind: "right wide-only",
      })),
      { title: "Created", cell: (user) => time(user.created_at), kind: "right" },
    ];
    update(list, card(null, table(columns, (await get("users")).users)));
  }, 10_000);
}

export function userPage(page) {
  const path = `users/${page.id}`;
  const [top, secret, rest] = [page.slot(), page.slot(), page.slot()];
  const addKey = async (name) =>
    update(secret, secretNotice("The new key", (await send("POST", `${path}/keys`, { name })).key));
  const revoke = (key) => async () => {
    const consequence = "It stops working at once, and so does every login made with it.";
    if (await confirm(`Revoke ${key.name || shortId(key.id)}?`, consequence, "Revoke key"))
      await send("DELETE", `${path}/keys/${key.id}`);
  };
  page.keepDoing(async () => {
    const [user, { keys }] = await Promise.all([get(path), get(`${path}/keys`)]);
    page.setTitle(user.name);
    const columns = [
      { title: "Key", cell: (key) => key.name || shortId(key.id), kind: "wraps" },
      { title: "Created", cell: (key) => time(key.created_at) },
      {
        unseenTitle: "Revoke",
        cell: (key) => h("button", { class: "danger", onclick: page.action(revoke(key)) }, "Revoke"),
        kind: "right",
      },
    ];
    update(top, heading(user.name, roles(user), h("a", { class: "button", href: `#/jobs?owner=${user.id}` }, "Jobs")));
    update(
      rest,
      card("Keys", creator(page, "What the key is for", "Add key", addKey), keys.length > 0 && table(columns, keys)),
      page.user.admin
        ? rightsCard(page, path, user)
        : card("Limits", facts(LIMITS.map(([limit, title]) => [title, user[limit] ?? "default"]))),
    );
  }, 10_000);
}

function rightsCard(page, path, user) {
  const right = ([name, title, meaning]) => {
    const onchange = page.action((event) => send("PATCH", path, { [name]: event.target.checked }));
    return h(
      "p",
      {},
      h("label", {}, h("input", { type: "checkbox", checked: user[name], onchange }), ` ${title} `, muted(meaning)),
    );
  };
  const limit = ([name, title]) =>
    h(
      "label",
      {},
      `${title} `,
      h("input", { type: "number", name, min: 0, placeholder: "default", value: user[name] }),
    );
  const onsubmit = page.action(({ target: { elements } }) => {
    const entered = ([name]) => [name, elements[name].value === "" ? null : Number(elements[name].value)];
    return send("PATCH", path, Object.fromEntries(LIMITS.map(entered)));
  });
  return card(
    "Rights and limits",
    RIGHTS.map(right),
    h("form", { class: "toolbar", onsubmit }, LIMITS.map(limit), h("button", {}, "Save limits")),
  );
}
