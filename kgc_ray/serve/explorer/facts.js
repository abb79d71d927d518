// Renders a fact with its probability and its evidence paths.

import { formatPercent, h, renderEntityLink } from "./dom.js";
import { getInverse } from "./relations.js";
import { getSignalLabel } from "./signals.js";

const MAX_VISIBLE_PATHS = 2; // evidence paths per fact before the rest are collapsed
const MAX_LABEL_LENGTH = 26; // characters of a relation name on an arrow

export const selectFactFields = ({ head, relation, tail, time }) => ({ head, relation, tail, time: time || null });

// Equal for a fact and its reverse under a symmetric or inverse relation.
export function getFactKey({ head, relation, tail, time }) {
  const inverse = getInverse(relation);
  const directions = [[head, relation, tail], ...(inverse ? [[tail, inverse.id, head]] : [])];
  return directions.map((ends) => JSON.stringify([...ends, time || null])).sort()[0];
}

// `suffix` says what is probable, if it is not the fact itself.
export function renderProbability(probability, suffix) {
  const bar = h("span");
  bar.style.width = `${100 * probability}%`;
  return h(
    "div.probability",
    { role: "meter", "aria-label": "Probability", "aria-valuenow": Math.round(100 * probability) },
    h("div.bar", {}, bar),
    h("b", {}, formatPercent(probability)),
    suffix && h("small", {}, suffix),
  );
}

function renderArrow(fact, isForward) {
  const characters = [...fact.relation_name];
  // Long relation names tend to have a common prefix, so the suffix is kept.
  const name =
    characters.length > MAX_LABEL_LENGTH ? `…${characters.slice(-MAX_LABEL_LENGTH).join("")}` : fact.relation_name;
  const label = fact.time ? `${name}, ${fact.time}` : name;
  return h(
    `span.arrow.${isForward ? "forward" : "backward"}`,
    { title: fact.relation_name },
    h("span", { dir: "auto" }, label),
  );
}

// Consecutive facts with a common entity are drawn as one chain. Any other fact starts a new chain.
function renderPath(evidence, ends) {
  const renderNode = (id, name) => h(`span.node${ends.includes(id) ? ".end" : ""}`, {}, renderEntityLink(id, name));
  const hasEntity = (fact, id) => fact && (fact.head === id || fact.tail === id);
  const parts = [];
  let currentId = null;
  evidence.facts.forEach((fact, index) => {
    if (!hasEntity(fact, currentId)) {
      const next = evidence.facts[index + 1];
      currentId = hasEntity(next, fact.head) && !hasEntity(next, fact.tail) ? fact.tail : fact.head;
      parts.push(
        index > 0 && h("span.and", {}, "and"),
        renderNode(currentId, currentId === fact.head ? fact.head_name : fact.tail_name),
      );
    }
    const isForward = fact.head === currentId;
    currentId = isForward ? fact.tail : fact.head;
    parts.push(
      h(
        "span.step",
        {},
        renderArrow(fact, isForward),
        renderNode(currentId, isForward ? fact.tail_name : fact.head_name),
      ),
    );
  });
  return h("div.path", { role: "group", "aria-label": evidence.text, title: getSignalLabel(evidence.signal) }, parts);
}

// Renders evidence whose text is a sentence. The facts that the text ends with become a list.
export function renderReason({ text, facts }) {
  const factsStart = facts.length ? text.indexOf(`: ${facts[0].head_name} [`) : -1;
  return h(
    "div.reason",
    { role: "group", "aria-label": text },
    h("p", { dir: "auto" }, factsStart < 0 ? text : text.slice(0, factsStart + 1)),
    factsStart >= 0 && facts.map(renderStatement),
  );
}

function renderEvidence(evidenceList, ends) {
  const paths = evidenceList.map((evidence) =>
    evidence.facts.length ? renderPath(evidence, ends) : renderReason(evidence),
  );
  const collapsed = paths.slice(MAX_VISIBLE_PATHS);
  return [
    paths.slice(0, MAX_VISIBLE_PATHS),
    collapsed.length && h("details", {}, h("summary", {}, `More evidence (${collapsed.length})`), collapsed),
  ];
}

export const renderTime = (time) => time && h("time", {}, /^\d+$/.test(time) ? ` at step ${time}` : ` on ${time}`);

export function renderStatement(fact) {
  const renderEntity = (id, name) =>
    id === null ? h("span.entity", { dir: "auto" }, name) : renderEntityLink(id, name);
  return h(
    "p.statement",
    {},
    renderEntity(fact.head, fact.head_name),
    " ",
    h("span.relation", { title: fact.relation, dir: "auto" }, fact.relation_name),
    " ",
    renderEntity(fact.tail, fact.tail_name),
    renderTime(fact.time),
  );
}

function renderLogicTags(fact) {
  const inverse = fact.head !== fact.tail && getInverse(fact.relation);
  const reverse = inverse && `${fact.tail_name} ${inverse.name} ${fact.head_name}`;
  const tags = [
    inverse &&
      h(
        "span.tag.symmetric",
        { title: `A decision also covers “${reverse}”.`, dir: "auto" },
        inverse.id === fact.relation ? "both directions" : `also: ${reverse}`,
      ),
    fact.implied && h("span.tag.implied", {}, "implied by a chain of known facts"),
  ].filter(Boolean);
  return tags.length > 0 && h("p.tags", {}, tags);
}

export const renderCard = (statement, badge, ...body) =>
  h("article.fact", {}, h("div.fact-header", {}, statement, badge), body);

export function renderFactCard(fact, ...footer) {
  if (fact.known) return renderCard(renderStatement(fact), h("span.tag", {}, "known"));
  return renderCard(
    renderStatement(fact),
    renderProbability(fact.probability),
    renderLogicTags(fact),
    fact.evidence.length
      ? renderEvidence(fact.evidence, [fact.head, fact.tail])
      : h("p.note", {}, "No chain of known facts supports this."),
    footer,
  );
}

export const updateProbability = (card, probability, suffix) =>
  card.querySelector(".probability").replaceWith(renderProbability(probability, suffix));
