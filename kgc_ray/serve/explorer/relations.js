// The relations of the served graph, which the router loads before each page.

import { getJson } from "./api.js";
import { h } from "./dom.js";

let relationsById = new Map();

export async function loadRelations() {
  const relations = await getJson("relations");
  relations.sort((a, b) => a.name.localeCompare(b.name));
  relationsById = new Map(relations.map((relation) => [relation.id, relation]));
}

// Returns the relation with the id or the name `text`, if there is one.
export const findRelation = (text) =>
  relationsById.get(text) ?? [...relationsById.values()].find(({ name }) => name === text);
// Returns the inverse of the relation `id`, if it has one. A symmetric relation is its own inverse.
export const getInverse = (id) => relationsById.get(relationsById.get(id)?.inverse);

export function renderRelationSelect(selectedText, ...leadingOptions) {
  const selected = findRelation(selectedText);
  return h(
    "select",
    { name: "relation", "aria-label": "Relation" },
    leadingOptions,
    [...relationsById.values()].map(({ id, name }) => h("option", { value: id, selected: id === selected?.id }, name)),
  );
}
