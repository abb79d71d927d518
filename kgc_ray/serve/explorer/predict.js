// The prediction page: the answers of one query, or the relations between two entities. The URL holds the query.

import { getJson, postJson } from "./api.js";
import {
  buildRoute,
  formatNumber,
  formatPercent,
  h,
  renderAsync,
  renderEmptyState,
  renderMoreButton,
  setChildren,
} from "./dom.js";
import { renderFactCard, renderTime } from "./facts.js";
import { FIRST_PAGE_SIZE, renderKnownList } from "./known.js";
import { getMode, renderPredictForm } from "./predict_form.js";
import { findRelation } from "./relations.js";
import { findEntity, renderEntityChoices } from "./search.js";
import { renderSuggestions } from "./suggestions.js";

const ANSWER_COUNT = 10; // before the list is expanded
const EXPANDED_ANSWER_COUNT = 100;
const MAX_RESULT_OFFSET = 0.75; // fraction of the viewport height below which the page scrolls to the result

export async function renderPredictPage(fields, model, signal) {
  const [entity, other] = await Promise.all(
    [fields.entity, fields.other].map((text) => (text ? findEntity(text, { limit: 1 }) : null)),
  );
  async function renderResult() {
    for (const [field, match] of Object.entries({ entity, other })) {
      const getRoute = ({ id }) => buildRoute("ask", { ...fields, [field]: id });
      if (fields[field] && !match) return renderEntityChoices(fields[field], getRoute);
    }
    const hasSubject = getMode(fields) === "pair" ? entity : fields.relation && (entity || fields.name);
    if (!hasSubject || (model.has_times && !fields.time)) return renderEmptyState("Fill in the form, and press Ask.");
    if (other) return renderRelations(fields, entity, other, signal);
    const relation = findRelation(fields.relation);
    if (!relation) throw Object.assign(new Error(`No relation is named “${fields.relation}”.`), { status: 422 });
    return renderAnswers(fields, entity, relation, signal);
  }
  // On a phone the form fills the screen, and would hide the result.
  function revealResult() {
    const isHidden = section.getBoundingClientRect().top > MAX_RESULT_OFFSET * innerHeight;
    if (isHidden && (fields.entity || fields.name)) section.scrollIntoView();
  }
  const loadResult = () => renderResult().finally(() => requestAnimationFrame(revealResult));
  const section = h("section.answers", {}, renderAsync("Ranking…", loadResult));
  return [h("h1", {}, "Ask"), renderPredictForm(fields, entity, other, model), section];
}

// Resolves to the output of `renderTop(ANSWER_COUNT)`, which is {content, count}, with a button that shows more.
async function renderExpandableAnswers(renderTop) {
  const { content, count } = await renderTop(ANSWER_COUNT);
  async function showMore() {
    setChildren(container, (await renderTop(EXPANDED_ANSWER_COUNT)).content);
    container.querySelector(".unlikely")?.setAttribute("open", "");
  }
  const container = h("div", {}, content, count >= ANSWER_COUNT && renderMoreButton("Show more", showMore));
  return container;
}

// On a graph with times, the known answers at `time` are followed by those at any time.
async function renderKnownAnswers(parameters, time) {
  async function renderGroup(groupParameters, suffix) {
    const group = await getJson("entity/facts", { ...groupParameters, limit: FIRST_PAGE_SIZE });
    return h(
      "div.group.known",
      {},
      h("h3", {}, h("span", {}, `Known answers (${formatNumber(group.count)})`, suffix)),
      group.count ? renderKnownList(group, groupParameters) : h("p.note", {}, "The graph has none."),
    );
  }
  return Promise.all([
    renderGroup({ ...parameters, time }, renderTime(time)),
    time && renderGroup(parameters, h("small", {}, " at any time")),
  ]);
}

function renderAnswers(fields, entity, relation, signal) {
  const isHead = fields.find !== "head";
  const [queryEnd, answerEnd] = isHead ? ["head", "tail"] : ["tail", "head"];
  const query = { relation: relation.id, time: fields.time };
  const buildFact = (answer) => ({
    ...answer,
    ...query,
    relation_name: relation.name,
    [queryEnd]: entity?.id ?? null,
    [`${queryEnd}_name`]: entity?.name ?? fields.name,
    [answerEnd]: answer.id,
    [`${answerEnd}_name`]: answer.name,
  });
  return renderExpandableAnswers(async (top) => {
    const subject = entity?.id ?? { name: fields.name, description: fields.description };
    const [prediction, knownGroups] = await Promise.all([
      postJson("predict", { ...query, top, [queryEnd]: subject }),
      entity && renderKnownAnswers({ id: entity.id, relation: relation.id, is_head: isHead }, fields.time),
    ]);
    // The server sorts by score, with which the probability need not decrease.
    const facts = prediction.answers.map(buildFact).sort((a, b) => b.probability - a.probability);
    const content = [
      knownGroups,
      prediction.probably_complete &&
        h(
          "p.notice.complete",
          {},
          h("b", {}, "Probably complete. "),
          `The chance that no answer is missing is ${formatPercent(prediction.complete_probability)}.`,
        ),
      h("h2", {}, "Suggested answers"),
      await renderSuggestions(facts, "No further answer is likely.", signal),
    ];
    return { content, count: facts.length };
  });
}

function renderRelations(fields, head, tail, signal) {
  const query = { head: head.id, tail: tail.id, time: fields.time };
  const buildFact = (answer) => ({
    ...answer,
    ...query,
    head_name: head.name,
    tail_name: tail.name,
    relation: answer.id,
    relation_name: answer.name,
  });
  const reverseRoute = buildRoute("ask", { ...fields, entity: tail.id, other: head.id });
  return renderExpandableAnswers(async (top) => {
    const { answers } = await postJson("predict/relations", { ...query, top, include_known: true });
    const { known = [], unknown = [] } = Object.groupBy(answers.map(buildFact), (fact) =>
      fact.known ? "known" : "unknown",
    );
    const content = [
      h(
        "div.heading",
        {},
        h("h2", {}, `How is ${head.name} related to ${tail.name}?`),
        h("a.note", { href: reverseRoute }, "Ask in the other direction"),
      ),
      known.map((fact) => renderFactCard(fact)),
      await renderSuggestions(unknown, `No ${known.length ? "further " : ""}relation is likely.`, signal),
    ];
    return { content, count: answers.length };
  });
}
