// An entity search box with autocompletion.

import { getJson } from "./api.js";
import { buildRoute, formatCount, h, setChildren } from "./dom.js";

const DEBOUNCE_MS = 100; // delay between the last keystroke and the request
const MAX_MATCHES = 50; // entities in a list of matches
let boxCount = 0;

const formatIdentity = ({ id, name, types }) => [...(id === name ? [] : [`id ${id}`]), ...types].join(" · ");
const renderSummary = (entity) => [
  h("strong", { dir: "auto" }, entity.name),
  h("small", {}, formatCount(entity.facts, "fact")),
  h("span", { dir: "auto" }, entity.description || formatIdentity(entity)),
];

// Returns a grid of links to `entities`. `getRoute(entity)` is the target of each.
export const renderEntityTiles = (entities, getRoute = ({ id }) => buildRoute("entity", { id })) =>
  h(
    "div.tiles",
    {},
    entities.map((entity) => h("a.tile", { href: getRoute(entity) }, renderSummary(entity))),
  );

// Resolves to the entity with the id or unique name `text`, or to null.
export const findEntity = (text, parameters) =>
  getJson("entity", { id: text, ...parameters }).catch((error) => {
    if (error.status !== 422) throw error;
    return null;
  });

// Says why `text` identifies no entity, and lists those that may have been meant.
export async function renderEntityChoices(text, getRoute) {
  const matches = text.trim() ? await getJson("entities", { q: text, limit: MAX_MATCHES }) : [];
  const homonyms = matches.filter(({ name }) => !name.localeCompare(text.trim(), "en", { sensitivity: "accent" }));
  const message =
    homonyms.length > 1
      ? `${homonyms.length} entities are named “${text}”. Which one do you mean?`
      : `No entity is named “${text}”.${matches.length ? " Did you mean one of these?" : ""}`;
  return [
    h("p.notice", { role: "alert" }, message),
    renderEntityTiles(homonyms.length > 1 ? homonyms : matches, getRoute),
  ];
}

// Calls `onSelect(entity, input)` when a match is chosen, and `onType()` on each edit.
export function renderSearchBox({ label, value = "", onSelect, onType }) {
  const id = `matches-${++boxCount}`;
  const list = h("ul.matches", { id, role: "listbox", hidden: true, onmousedown: (event) => event.preventDefault() });
  const input = h("input", {
    type: "search",
    value,
    placeholder: label,
    maxLength: 2000,
    autocomplete: "off",
    spellcheck: false,
    role: "combobox",
    "aria-label": label,
    "aria-controls": id,
    "aria-expanded": false,
  });
  let matches = [];
  let activeIndex = 0;
  let latestRequestId = 0; // the response to any earlier request is ignored
  let debounceTimer;
  let pendingSearch;

  function showItems(...items) {
    list.hidden = !setChildren(list, items).children.length;
    input.setAttribute("aria-expanded", !list.hidden);
    input.setAttribute("aria-activedescendant", `${id}-${activeIndex}`);
  }

  const showMatches = () =>
    showItems(
      matches[0].approximate && h("li.hint", {}, "No entity has such a name. Did you mean:"),
      matches.map((entity, index) =>
        h(
          "li",
          {
            id: `${id}-${index}`,
            role: "option",
            "aria-selected": index === activeIndex,
            onclick: () => selectEntity(entity),
          },
          renderSummary(entity),
        ),
      ),
    );

  function closeList() {
    clearTimeout(debounceTimer);
    matches = [];
    debounceTimer = null;
    latestRequestId++;
    showItems();
  }

  function selectEntity(entity) {
    closeList();
    onSelect(entity, input);
  }

  async function fetchMatches() {
    const requestId = ++latestRequestId;
    debounceTimer = null;
    const result = await getJson("entities", { q: input.value, limit: MAX_MATCHES }).catch((error) => error);
    if (requestId !== latestRequestId) return;
    matches = result instanceof Error ? [] : result;
    activeIndex = matches[0]?.approximate ? -1 : 0; // so that Enter does not choose an approximate match
    if (matches.length) showMatches();
    else showItems(h("li.hint", {}, result.message ?? "No entity has such a name."));
  }

  input.oninput = () => {
    onType?.();
    clearTimeout(debounceTimer);
    if (input.value.trim()) debounceTimer = setTimeout(() => (pendingSearch = fetchMatches()), DEBOUNCE_MS);
    else closeList();
  };
  input.onblur = closeList;
  input.onkeydown = async (event) => {
    const step = { ArrowDown: 1, ArrowUp: activeIndex < 0 ? 0 : -1 }[event.key];
    if (step !== undefined && matches.length) {
      event.preventDefault();
      activeIndex = (activeIndex + step + matches.length) % matches.length;
      showMatches();
      document.getElementById(`${id}-${activeIndex}`).scrollIntoView({ block: "nearest" });
    } else if (event.key === "Escape") closeList();
    else if (event.key === "Enter" && !event.isComposing && (debounceTimer || !list.hidden || !input.form)) {
      event.preventDefault();
      clearTimeout(debounceTimer);
      await (debounceTimer ? fetchMatches() : pendingSearch); // wait for the matches of the latest text
      if (matches[activeIndex]) selectEntity(matches[activeIndex]);
    }
  };
  return h("div.search", {}, input, list);
}
