// The entity page: an entity's properties, its known facts, its probable missing ones and the decisions on them.

import { getJson } from "./api.js";
import { buildRoute, h, renderAsync, renderEmptyState, renderMoreButton, setChildren } from "./dom.js";
import { DecisionHistory } from "./history.js";
import { FIRST_PAGE_SIZE, renderKnownList } from "./known.js";
import { SUGGESTIONS } from "./queues.js";
import { getInverse } from "./relations.js";
import { findEntity, renderEntityChoices } from "./search.js";
import { renderSuggestions } from "./suggestions.js";

const MAX_VISIBLE_TYPES = 12; // before the list is expanded
const MAX_VISIBLE_PROPERTIES = 12; // before the list is expanded
const SUGGESTION_COUNT = 8;

export async function renderEntityPage(fields, model, signal) {
  const text = fields.id ?? "";
  const entity = await findEntity(text, { limit: FIRST_PAGE_SIZE, omit_reverses: true });
  if (!entity) return renderEntityChoices(text);
  document.title = `${entity.name} · kgc-ray`;
  const missingSection = h(
    "section.missing",
    {},
    h("h2", {}, "Possibly missing"),
    renderAsync("Looking for missing facts…", () => renderMissingFacts(entity, signal)),
    renderAsync("Loading decisions…", () => renderDecisions(entity, signal)),
  );
  const types = entity.types.map((type) => h("span.tag", { dir: "auto" }, type));
  return [
    h("h1", { dir: "auto" }, entity.name),
    renderExpandable(
      "p.tags",
      [entity.id !== entity.name && h("code", {}, `id ${entity.id}`), ...types],
      MAX_VISIBLE_TYPES,
    ),
    h("p.description", { dir: "auto" }, entity.description),
    entity.properties.length > 0 &&
      renderExpandable("dl.properties", entity.properties.map(renderProperty), MAX_VISIBLE_PROPERTIES),
    h(
      "div.columns.entity-columns",
      {},
      h(
        "section.known",
        {},
        h(
          "div.heading",
          {},
          h("h2", {}, "Known"),
          h("button.more.narrow-only", { onclick: () => missingSection.scrollIntoView() }, "Possibly missing ↓"),
        ),
        entity.known.length
          ? entity.known.map((group) => renderKnownGroup(entity, group))
          : renderEmptyState("The graph has no fact about it."),
        h("a.button", { href: buildRoute("ask", { entity: entity.id }) }, "Ask about another relation"),
      ),
      missingSection,
    ),
  ];
}

const renderProperty = ({ name, values }) =>
  h("div", {}, h("dt", { dir: "auto" }, name), h("dd", { dir: "auto" }, values.join(", ")));

// Returns a `tag` element with the first `visibleCount` of `children`, and a button that shows the others.
function renderExpandable(tag, children, visibleCount) {
  const hiddenCount = children.length - visibleCount;
  const element = h(
    tag,
    {},
    children.slice(0, visibleCount),
    hiddenCount > 0 && renderMoreButton(`and ${hiddenCount} more`, async () => setChildren(element, children)),
  );
  return element;
}

function renderKnownGroup(entity, group) {
  const relation = h("span.relation", { dir: "auto" }, group.relation_name);
  const queryFields = { entity: entity.id, relation: group.relation, find: group.is_head ? "tail" : "head" };
  const parameters = { id: entity.id, relation: group.relation, is_head: group.is_head, omit_reverses: true };
  return h(
    "div.group",
    {},
    h(
      "h3",
      {},
      h(
        "span",
        {},
        group.is_head ? [entity.name, " ", relation, " …"] : ["… ", relation, " ", entity.name],
        !group.is_head && getInverse(group.relation) && h("small", {}, " (known in this direction only)"),
      ),
      h("a", { href: buildRoute("ask", { ...queryFields, time: group.others[0].time }) }, "What else?"),
    ),
    renderKnownList(group, parameters),
  );
}

async function renderMissingFacts(entity, signal) {
  const { facts } = await getJson("entity/missing", { id: entity.id, top: SUGGESTION_COUNT });
  return renderSuggestions(facts, "The model expects nothing more about it.", signal);
}

async function renderDecisions(entity, signal) {
  const section = h("section.decided");
  const history = new DecisionHistory(SUGGESTIONS, { entity: entity.id }, signal, ({ matching }) => {
    section.hidden = !matching;
  });
  await history.reload();
  return setChildren(section, h("h2", {}, "Reviewed"), history.element);
}
