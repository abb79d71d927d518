// The cards of the review page. Those after the selected one follow the server's ranking, and the others stay put.

import { getJson, sleep } from "./api.js";
import { DecisionControls, decisionEvents, getReviewerId, undoDecision, waitForDecisions } from "./decisions.js";
import {
  guardAgainstClicks,
  h,
  renderEmptyState,
  renderError,
  renderLoading,
  renderMoreButton,
  setChildren,
  showToast,
} from "./dom.js";
import { updateProbability } from "./facts.js";
import { SUGGESTIONS } from "./queues.js";
import { lookUpDecisions, rescoreCards } from "./suggestions.js";

const PAGE_SIZE = 12; // cards from the selected one onwards
const RETRY_INTERVAL_MS = 700; // between requests while the server computes or re-ranks the queue

// Whether the header of `card`, which holds its statement, is inside the viewport.
function isOnScreen(card) {
  const { top, bottom } = card.firstChild.getBoundingClientRect();
  return top >= 0 && bottom <= innerHeight;
}

export class CardQueue {
  #list = h("div");
  #footer = h("div");
  element = h("div.queue", {}, this.#list, this.#footer);
  #entries = []; // {key, item, controls, card}, in page order
  #selected = null;
  #response = null; // the latest complete response of the queue's route
  #cardCount = PAGE_SIZE;
  #latestRequestId = 0;
  #isRefreshing = false;

  constructor(queue, relation, signal) {
    Object.assign(this, { queue, relation, signal });
    decisionEvents.addEventListener("decision", () => this.refresh(), { signal });
  }

  // Loads the server's current ranking, and repeats the request until that is up to date.
  async refresh() {
    const requestId = ++this.#latestRequestId;
    const isCurrent = () => requestId === this.#latestRequestId && !this.signal.aborted;
    this.#isRefreshing = true;
    if (!this.#selected) setChildren(this.#footer, renderLoading(this.queue.loadingText));
    try {
      while (isCurrent()) {
        const response = await getJson(`review/${this.queue.name}`, { relation: this.relation });
        if (!isCurrent()) return;
        if (response.ready) {
          this.#response = response;
          this.#reopenListedCards();
          this.#render();
          if (!response.reranking) return await this.#updateUnlistedCards();
        }
        await sleep(RETRY_INTERVAL_MS);
      }
    } catch (error) {
      const retry = () => this.refresh();
      if (isCurrent()) setChildren(this.#footer, renderError(error, retry));
    } finally {
      if (isCurrent()) this.#isRefreshing = false;
    }
  }

  async poll() {
    if (this.#response && !this.#isRefreshing) await this.refresh();
  }

  // Decides the selected card. If that is off screen, this only selects a card that the reviewer can see.
  decideSelected(action) {
    if (!this.#selected) return;
    const { card, controls } = this.#selected;
    if (!isOnScreen(card)) {
      const visible = this.#entries.find((entry) => entry.controls.isUndecided && isOnScreen(entry.card));
      this.#select(visible ?? this.#selected, { scroll: true });
      showToast("Nothing was decided, because the selected card was off screen. Press again for the highlighted one.");
    } else if (controls.isUndecided) {
      controls.decide(action);
      this.#select(this.#selected, { scroll: true });
    } else {
      this.moveSelection(1);
      showToast("Nothing was decided, because that card has a decision already.");
    }
  }

  moveSelection(step) {
    const next = this.#findUndecided(this.#selected, step);
    if (!next) return;
    this.#select(next, { scroll: true });
    this.#render();
  }

  // Undoes the latest decision that was made in this browser.
  async undoLatest() {
    await waitForDecisions();
    const [decision] = (await getJson(this.queue.decisionsPath, { reviewer: getReviewerId(), limit: 1 })).latest;
    if (!decision) return showToast("You have made no decision to undo.");
    await undoDecision(this.queue, decision);
    const entry = this.#entries.find(({ key }) => key === this.queue.getKey(decision));
    if (entry?.controls.isUndecided) this.#select(entry, { scroll: true });
  }

  // Returns the nearest undecided entry after `start`, or before it if `step` is negative.
  #findUndecided(start, step) {
    const entries = step > 0 ? this.#entries : this.#entries.toReversed();
    return entries.slice(entries.indexOf(start) + 1).find(({ controls }) => controls.isUndecided);
  }

  #select(entry, { scroll = false } = {}) {
    this.#selected?.card.removeAttribute("aria-current");
    this.#selected = entry ?? null;
    entry?.card.setAttribute("aria-current", true);
    if (!entry || !scroll) return;
    const previousOffset = scrollY;
    entry.card.scrollIntoView({ block: "nearest" });
    if (!isOnScreen(entry.card)) entry.card.scrollIntoView(); // the card is higher than the viewport
    if (scrollY !== previousOffset) for (const { controls } of this.#entries) guardAgainstClicks(controls.element);
  }

  #createEntry(item) {
    const { queue } = this;
    const controller = new AbortController();
    const controls = new DecisionControls(queue, item, AbortSignal.any([this.signal, controller.signal]), () =>
      this.#select(this.#findUndecided(entry, 1) ?? this.#findUndecided(entry, -1)),
    );
    const renderDescription = (id) => {
      const entity = this.#response.entities.find((candidate) => candidate.id === id);
      return entity && h("p.note.clamped", { dir: "auto" }, h("b", {}, entity.name), ` ${entity.description}`);
    };
    const card = queue.renderCard(item, queue.getEntityIds(item).map(renderDescription), controls.element);
    const entry = { key: queue.getKey(item), item, controls, card, controller };
    return entry;
  }

  #render() {
    const items = this.#response[this.queue.itemsField];
    const itemsByKey = new Map(items.map((item) => [this.queue.getKey(item), item]));
    const previous = this.#entries;
    const lastFixedIndex = previous.findLastIndex((entry) => entry === this.#selected || !entry.controls.isUndecided);
    const entries = previous.slice(0, lastFixedIndex + 1);
    const fixedKeys = new Set(entries.map(({ key }) => key));
    const upcomingKeys = [...itemsByKey.keys()].filter((key) => !fixedKeys.has(key));
    const upcomingCount = this.#cardCount - (this.#selected ? 1 : 0);
    for (const key of upcomingKeys.slice(0, upcomingCount)) {
      entries.push(previous.find((entry) => entry.key === key) ?? this.#createEntry(itemsByKey.get(key)));
    }
    for (const entry of previous.filter((entry) => !entries.includes(entry))) {
      entry.card.remove();
      entry.controller.abort();
    }
    entries.forEach((entry, index) => {
      const item = itemsByKey.get(entry.key);
      if (item && this.queue === SUGGESTIONS && entry.controls.isUndecided) {
        updateProbability(entry.card, item.probability);
      }
      const occupant = this.#list.children[index];
      if (occupant !== entry.card) this.#list.insertBefore(entry.card, occupant ?? null);
    });
    const firstMovedIndex = previous.findIndex((entry, index) => entry !== entries[index]);
    if (firstMovedIndex >= 0)
      for (const { controls } of entries.slice(firstMovedIndex)) guardAgainstClicks(controls.element);
    this.#entries = entries;
    if (!this.#selected) this.#select(this.#findUndecided(null, 1));

    const showMore = async () => {
      this.#cardCount += PAGE_SIZE;
      this.#render();
    };
    setChildren(
      this.#footer,
      upcomingKeys.length > upcomingCount && renderMoreButton("Show more", showMore),
      !items.length && renderEmptyState("Nothing is left to review."),
    );
  }

  // A decided card that the server lists again was undone on another page.
  #reopenListedCards() {
    const listedKeys = new Set(this.#response[this.queue.itemsField].map(this.queue.getKey));
    for (const { key, controls } of this.#entries) if (controls.decision && listedKeys.has(key)) controls.show(null);
  }

  // A card that the server no longer lists was decided by another reviewer, or has become improbable.
  async #updateUnlistedCards() {
    if (this.queue !== SUGGESTIONS) return;
    const listedKeys = new Set(this.#response.facts.map(this.queue.getKey));
    const isUndecided = ({ controls }) => controls.isUndecided;
    const unlisted = this.#entries.filter((entry) => isUndecided(entry) && !listedKeys.has(entry.key));
    const decisions = await lookUpDecisions(unlisted.map(({ item }) => item));
    decisions.forEach((decision, index) => decision && unlisted[index].controls.show(decision));
    await rescoreCards(unlisted.filter(isUndecided));
  }
}
