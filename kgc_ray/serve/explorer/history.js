// The stored decisions of one kind of review, newest first and page by page.

import { getJson } from "./api.js";
import { decisionEvents, renderDecisionStatus, renderUndoButton } from "./decisions.js";
import { formatNumber, guardAgainstClicks, h, renderMoreButton, setChildren, showToast } from "./dom.js";

const FIRST_PAGE_SIZE = 10; // decisions shown before the list is expanded
const PAGE_SIZE = 100; // decisions per expansion
const MAX_LIMIT = 1000; // decisions per request, which is the server's limit

export class DecisionHistory {
  element = h("fieldset.history");
  #response = { latest: [] };
  #latestRequestId = 0;

  // `filter` has parameters of the queue's decisions route. `onLoad(response)` is called after each change.
  constructor(queue, filter, signal, onLoad) {
    Object.assign(this, { queue, filter, onLoad });
    const handleDecision = () => this.reload().catch((error) => showToast(error.message));
    decisionEvents.addEventListener("decision", handleDecision, { signal });
  }

  // Loads at least as many decisions as are shown, plus `extraCount`.
  async reload(extraCount = 0) {
    const requestId = ++this.#latestRequestId;
    const count = Math.max(FIRST_PAGE_SIZE, this.#response.latest.length + extraCount);
    const latest = [];
    let response;
    do {
      const limit = Math.min(count - latest.length, MAX_LIMIT);
      response = await getJson(this.queue.decisionsPath, { ...this.filter, offset: latest.length, limit });
      latest.push(...response.latest);
    } while (latest.length < Math.min(count, response.matching));
    response.latest = latest;
    if (requestId !== this.#latestRequestId || JSON.stringify(response) === JSON.stringify(this.#response)) return;
    this.#response = response;
    this.#render();
    this.onLoad(response);
  }

  #render() {
    const { queue } = this;
    const { latest, matching } = this.#response;
    const renderRow = (decision) =>
      h(
        "li",
        {},
        h("div", {}, renderDecisionStatus(queue, decision), queue.renderSubject(decision)),
        renderUndoButton(queue, decision),
      );
    const olderCount = matching - latest.length;
    setChildren(
      this.element,
      h("ul", {}, latest.map(renderRow)),
      olderCount > 0 && renderMoreButton(`Show older (${formatNumber(olderCount)})`, () => this.reload(PAGE_SIZE)),
    );
    guardAgainstClicks(this.element);
  }
}
