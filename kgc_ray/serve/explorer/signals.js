// Plain-language labels of the model's signals.

import { capitalize, formatPercent, h } from "./dom.js";

const SIGNAL_LABELS = new Map([
  ["paths", "Chains of known facts"],
  ["constants", "Entities that share a fact"],
  ["regression", "Facts that occur together"],
  ["neighbours", "Answers of similar entities"],
  ["priors", "Frequent answers"],
  ["embedding", "Position in the graph"],
  ["time", "Facts close in time"],
  ["temporal-embedding", "Position in the graph at that time"],
  ["words", "Shared words"],
  ["text", "Similar descriptions"],
  ["projection", "What the description suggests"],
  ["wording", "Meaning of the relation's name"],
  ["properties", "Property values"],
  ["search", "Chains of known facts"],
  ["logic", "Follows from known facts"],
  ["kermit", "Text model (KERMIT)"],
  ["cosign", "Generative model (COSIGN)"],
]);

// A signal from a plugin has no label, so its name is formatted.
export const getSignalLabel = (name) => SIGNAL_LABELS.get(name) ?? capitalize(name.replaceAll(/[-_]/g, " "));

// `attributions` maps each signal's name to its fraction of an answer's lead over the other candidates.
export function renderAttributions(attributions) {
  const labels = Object.entries(attributions).map(
    ([name, fraction]) => `${getSignalLabel(name)} (${formatPercent(fraction)})`,
  );
  return labels.length > 0 && h("p.note.attributions", {}, `Rank based on: ${labels.join(" · ")}`);
}
