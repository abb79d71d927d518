// The three kinds of review: their routes, their cards and their verdicts.

import { h, renderEntityLink, setChildren } from "./dom.js";
import {
  getFactKey,
  renderCard,
  renderFactCard,
  renderProbability,
  renderReason,
  renderStatement,
  selectFactFields,
} from "./facts.js";

const selectReplacement = (fact) => ({
  ...fact,
  head: fact.suggested_head ?? fact.head,
  head_name: fact.suggested_head_name ?? fact.head_name,
  tail: fact.suggested_tail ?? fact.tail,
  tail_name: fact.suggested_tail_name ?? fact.tail_name,
});
const hasReplacement = (fact) => Boolean(fact.suggested_head ?? fact.suggested_tail);
const renderReplacement = (fact, label) =>
  h("div.replacement", {}, h("small", {}, label), renderStatement(selectReplacement(fact)));
const renderPair = (pair, text) =>
  h(
    "p.statement",
    {},
    renderEntityLink(pair.second, pair.second_name),
    h("span.relation", {}, ` ${text} `),
    renderEntityLink(pair.first, pair.first_name),
  );
const formatMergeDirection = ({ first, first_name }) =>
  `A merge keeps ${first_name}${first === first_name ? "" : ` (id ${first})`}.`;
const CORRECTIONS_DOWNLOAD = { label: "Download corrections", fileName: "corrections.csv" };

// In each action, `key` is the keyboard shortcut and `result` is the label of a stored decision.
export const SUGGESTIONS = {
  name: "suggestions",
  title: "Missing facts",
  introduction: "The facts that are likeliest to be true but missing. Each decision re-ranks the rest.",
  loadingText: "Looking for the likeliest missing facts…",
  itemsField: "facts",
  decisionsPath: "review/decisions",
  verdictField: "verdict",
  hasRelations: true,
  download: { label: "Download accepted", fileName: "accepted.csv" },
  actions: [
    { verdict: "accepted", label: "Accept", result: "accepted", key: "a", style: "positive" },
    { verdict: "rejected", label: "Reject", result: "rejected", key: "r", style: "negative" },
  ],
  getKey: getFactKey,
  getEntityIds: (fact) => [fact.head, fact.tail],
  selectFields: selectFactFields,
  renderSubject: renderStatement,
  renderCard: renderFactCard,
};

export const FINDINGS = {
  name: "findings",
  title: "Wrong facts",
  introduction: "The facts of the graph that are likeliest to be wrong, each scored as though it were absent.",
  loadingText: "Auditing every fact. On a large graph this takes minutes…",
  itemsField: "findings",
  decisionsPath: "review/findings/decisions",
  verdictField: "action",
  hasRelations: true,
  download: CORRECTIONS_DOWNLOAD,
  actions: [
    { verdict: "keep", label: "Keep", result: "kept", key: "c", style: "positive" },
    { verdict: "remove", label: "Remove", result: "removed", key: "x", style: "negative" },
    { verdict: "replace", label: "Replace", result: "replaced", key: "s", style: "neutral", appliesTo: hasReplacement },
  ],
  getKey: getFactKey,
  getEntityIds: (fact) => [fact.head, fact.tail],
  selectFields: (fact) => ({
    ...selectFactFields(fact),
    suggested_head: fact.suggested_head,
    suggested_tail: fact.suggested_tail,
  }),
  renderSubject: (fact) => [renderStatement(fact), fact.action === "replace" && renderReplacement(fact, "by")],
  renderCard: (fact, ...footer) =>
    renderCard(
      renderStatement(fact),
      renderProbability(fact.error_probability, "wrong"),
      hasReplacement(fact) && renderReplacement(fact, "Suggested instead:"),
      fact.evidence.map(renderReason),
      footer,
    ),
};

export const DUPLICATES = {
  name: "duplicates",
  title: "Duplicates",
  introduction: "The entities that are likeliest to be one. A merge keeps one of them, with the facts of both.",
  loadingText: "Comparing entities…",
  itemsField: "pairs",
  decisionsPath: "review/duplicates/decisions",
  verdictField: "action",
  hasRelations: false,
  download: CORRECTIONS_DOWNLOAD,
  actions: [
    { verdict: "merge", label: "Merge", result: "merged", key: "m", style: "positive" },
    { verdict: "keep", label: "Keep both", result: "kept apart", key: "b", style: "negative" },
  ],
  getKey: (pair) => JSON.stringify([pair.first, pair.second].sort()),
  getEntityIds: (pair) => [pair.second, pair.first],
  selectFields: ({ first, second }) => ({ first, second }),
  renderSubject: (pair) => renderPair(pair, pair.action === "merge" ? "into" : "and"),
  renderCard(pair, ...footer) {
    // The decision buttons read `pair`, so it is changed in place.
    function swapEntities() {
      const { first, first_name, second, second_name } = pair;
      Object.assign(pair, { first: second, first_name: second_name, second: first, second_name: first_name });
      card.querySelector(".statement").replaceWith(renderPair(pair, "is a duplicate of"));
      setChildren(direction, formatMergeDirection(pair));
    }
    const direction = h("span", { dir: "auto" }, formatMergeDirection(pair));
    const card = renderCard(
      renderPair(pair, "is a duplicate of"),
      renderProbability(pair.probability),
      pair.evidence.map(renderReason),
      h("p.note.merge-direction", {}, direction, h("button.more", { onclick: swapEntities }, "Swap")),
      footer,
    );
    return card;
  },
};

export const QUEUES = [SUGGESTIONS, FINDINGS, DUPLICATES];
