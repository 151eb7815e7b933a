// The menus that choose the table's columns, and what runs are grouped by.

import { byId, fill, h, whole } from "./dom.js";
import { adjust, view } from "./view.js";

const SEEDS = ":seeds";
const MOST_CHOICES = 200;
export const WHICH = { "": "last", ":best_min": "lowest", ":best_max": "highest" };

const KINDS = [/^:config\//, /^[^:]/, /^:/]; // The order of columns: settings, metrics, the rest.

/** `menu` is a `details` element, and `chosen` the ids that the runs are grouped by. */
export function showGroupMenu(menu, { settings, differing }, chosen) {
  const own = [
    { id: SEEDS, title: "Seeds: all settings but the seed" },
    { id: ":group", title: "The run's group" },
    ...settings.filter(({ id }, at) => at < differing || chosen.includes(id)),
  ];
  const named = (id) => (id === SEEDS ? "seeds" : id.replace(/^:(config\/)?/, ""));
  menu.querySelector("summary").textContent = chosen.length
    ? `Grouped by ${chosen.map(named).join(", ")}`
    : "Group";
  fill(
    menu.querySelector(".choices"),
    own.map(({ id, title }) => choice(id, title)),
  );
  tick(menu, chosen);
  menu.onchange = ({ target }) => adjust({ by: toggled(chosen, target), open: [] });
}

/** `asked` has the columns that the server has yet to send, if any. */
export function showColumnMenu(table, asked) {
  const menu = byId("column-menu");
  const { about, settings, differing, keys } = table.choices;
  const typed = byId("column-filter").value.trim().toLowerCase();
  const section = (title, list, nameOf, render) => {
    const found = list.filter((each) => nameOf(each).toLowerCase().includes(typed));
    const rest = found.length - MOST_CHOICES;
    const more = rest > 0 && h("p.muted", null, `${whole(rest)} more: type to find them`);
    const choices = found.slice(0, MOST_CHOICES).map(render);
    return found.length > 0 && h("fieldset", null, h("legend", null, title), choices, more);
  };
  const plain = [({ title }) => title, ({ id, title }) => choice(id, title)];
  const sections = [
    section("Metrics", keys, String, metricChoices),
    section("Settings that differ", settings.slice(0, differing), ...plain),
    section("About the run", about, ...plain),
    section("Other settings", settings.slice(differing), ...plain),
  ].filter(Boolean);
  fill(menu.querySelector(".choices"), sections.length ? sections : h("p.muted", null, "No match"));

  const shown = table.columns.map(({ id }) => id);
  const unseen = settings.slice(0, differing).filter(({ id }) => !shown.includes(id)).length;
  const chosen = asked ?? shown;
  fill(
    menu.querySelector("summary"),
    "Columns",
    unseen > 0 &&
      h("span.count", null, `${whole(unseen)} more ${unseen > 1 ? "differ" : "differs"}`),
  );
  tick(menu, chosen);
  byId("column-filter").oninput = () => showColumnMenu(table, asked);
  menu.querySelector(".choices").onchange = ({ target }) => {
    const kind = (id) => KINDS.findIndex((pattern) => pattern.test(id));
    const ids = toggled(chosen, target).sort((a, b) => kind(a) - kind(b));
    const col = ids.length ? ids : [":name"]; // With none, the usual ones would come back.
    adjust({ col, ...(target.value === table.sort && { sort: "", desc: false }) });
  };
}

function metricChoices(key) {
  const boxes = Object.entries(WHICH).map(([end, which]) =>
    choice(key + end, which, `${key}, ${which}`),
  );
  return h("div.three", null, h("span", null, key), boxes);
}

function choice(value, title, ariaLabel = null) {
  const input = h("input", { type: "checkbox", value, ariaLabel });
  return h("label", null, input, title);
}

function tick(menu, chosen) {
  for (const box of menu.querySelectorAll("[type=checkbox]"))
    box.checked = chosen.includes(box.value);
}

const toggled = (ids, { value, checked }) => [
  ...ids.filter((id) => id !== value),
  ...(checked ? [value] : []),
];

const openMenus = () => [...document.querySelectorAll("details.menu[open]")];

for (const name of ["pointerdown", "keyup"]) {
  addEventListener(name, ({ target }) => {
    for (const menu of openMenus()) menu.open = menu.contains(target);
  });
}
addEventListener("keydown", ({ key }) => {
  for (const menu of key === "Escape" ? openMenus() : []) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});
