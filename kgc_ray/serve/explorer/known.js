// The known facts of one entity, relation and direction, loaded page by page.

import { getJson } from "./api.js";
import { formatNumber, h, renderEntityLink, renderMoreButton } from "./dom.js";

export const FIRST_PAGE_SIZE = 20; // facts shown before the list is expanded
const PAGE_SIZE = 1000; // facts per expansion, which is the server's limit

// `group` is the first page, and `parameters` select its facts in /v1/entity/facts.
export function renderKnownList(group, parameters) {
  const list = h("ul.nodes");
  function appendPage({ others, count }, offset) {
    const renderItem = ({ id, name, time }) =>
      h("li.node", {}, renderEntityLink(id, name), time && h("time", {}, ` ${time}`));
    list.append(...others.map(renderItem));
    const shownCount = offset + others.length;
    if (shownCount >= count) return;
    async function loadNextPage() {
      const page = await getJson("entity/facts", { ...parameters, offset: shownCount, limit: PAGE_SIZE });
      moreItem.remove();
      appendPage(page, shownCount);
    }
    const moreItem = h("li", {}, renderMoreButton(`and ${formatNumber(count - shownCount)} more`, loadNextPage));
    list.append(moreItem);
  }
  appendPage(group, 0);
  return list;
}
