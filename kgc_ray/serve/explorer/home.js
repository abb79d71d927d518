// The home page: the size of the graph, the model's accuracy and the entities with the most facts.

import { getJson } from "./api.js";
import { formatNumber, formatPercent, h } from "./dom.js";
import { renderEntityTiles } from "./search.js";

const TILE_COUNT = 12;

export async function renderHomePage(fields, model) {
  const renderStatistic = (value, label) => h("div.statistic", {}, h("b", {}, value), label);
  const entities = await getJson("entities", { limit: TILE_COUNT });
  return [
    h("h1", {}, "What is this graph missing?"),
    h("p.note", {}, "Search for an entity, ask about a new one, or review the likeliest facts."),
    h(
      "div.statistics",
      {},
      renderStatistic(formatNumber(model.entities), "entities"),
      renderStatistic(formatNumber(model.relations), "relations"),
      renderStatistic(formatNumber(model.facts), "facts"),
      model.test &&
        renderStatistic(
          formatPercent(model.test.hits_at_10),
          `of held-out answers rank in the top 10 (MRR ${model.test.mrr.toFixed(3)})`,
        ),
    ),
    h("h2", {}, "Entities with the most facts"),
    renderEntityTiles(entities),
  ];
}
