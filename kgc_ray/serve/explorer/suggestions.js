// The suggested facts of the entity page and the prediction page, each with its decision buttons.

import { postJson } from "./api.js";
import { DecisionControls, decisionEvents } from "./decisions.js";
import { formatCount, h, showToast } from "./dom.js";
import { renderFactCard, selectFactFields, updateProbability } from "./facts.js";
import { SUGGESTIONS } from "./queues.js";
import { renderAttributions } from "./signals.js";

const MIN_PROBABILITY = 0.01; // less probable suggestions are collapsed

const isDecidable = (fact) => !fact.known && fact.head !== null && fact.tail !== null;

// Resolves to the stored decision on each of `facts`, or null.
export async function lookUpDecisions(facts) {
  if (!facts.length) return [];
  return (await postJson("review/decisions/lookup", { facts: facts.map(selectFactFields) })).decisions;
}

// Sets the probability on each {item, card} of `entries` to the one that the current decisions give.
export async function rescoreCards(entries) {
  if (!entries.length) return;
  const { facts } = await postJson("score", { facts: entries.map(({ item }) => selectFactFields(item)) });
  entries.forEach(({ card }, index) => updateProbability(card, facts[index].probability));
}

// Resolves to the cards of `facts`, with the unlikely ones collapsed. `emptyText` is shown if all are unlikely.
export async function renderSuggestions(facts, emptyText, signal) {
  const entries = facts.map((item) => {
    const controls = isDecidable(item) && new DecisionControls(SUGGESTIONS, item, signal);
    return { item, controls, card: renderFactCard(item, renderAttributions(item.signals ?? {}), controls?.element) };
  });
  const decidable = entries.filter(({ controls }) => controls);
  const decisions = await lookUpDecisions(decidable.map(({ item }) => item));
  decisions.forEach((decision, index) => decision && decidable[index].controls.show(decision));
  const handleDecision = () =>
    rescoreCards(decidable.filter(({ controls }) => controls.isUndecided)).catch((error) => showToast(error.message));
  decisionEvents.addEventListener("decision", handleDecision, { signal });

  const { likely = [], unlikely = [] } = Object.groupBy(entries, ({ item }) =>
    item.probability >= MIN_PROBABILITY ? "likely" : "unlikely",
  );
  const selectCard = ({ card }) => card;
  return [
    likely.length ? likely.map(selectCard) : h("p.note.empty", {}, emptyText),
    unlikely.length > 0 &&
      h(
        "details.unlikely",
        {},
        h("summary", {}, `${formatCount(unlikely.length, "suggestion")} under 1%`),
        unlikely.map(selectCard),
      ),
  ];
}
