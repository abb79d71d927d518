// Records decisions. Each request names the stored decision that the reviewer saw, so that the server detects conflicts.

import { postJson } from "./api.js";
import { askConfirmation, capitalize, guardAgainstClicks, h, setChildren, showToast } from "./dom.js";
import { FINDINGS, SUGGESTIONS } from "./queues.js";

const UNDECIDED = "undecided";
const REVIEWER_ID_BYTES = 8;
const CONFIRMATION_DURATION_MS = 2000; // short, since on a phone the message covers the next card
let lastRequest = Promise.resolve();

// Dispatches a "decision" event with {queue, item, decision} whenever the stored decision on an item becomes known.
export const decisionEvents = new EventTarget();

// Returns the random identifier of this browser.
export function getReviewerId() {
  if (!localStorage.getItem("reviewer")) {
    localStorage.setItem("reviewer", crypto.getRandomValues(new Uint8Array(REVIEWER_ID_BYTES)).join("-"));
  }
  return localStorage.getItem("reviewer");
}

export const isOwnDecision = (decision) => decision.reviewer === getReviewerId();
export const findAction = (queue, decision) =>
  queue.actions.find(({ verdict }) => verdict === decision[queue.verdictField]);
export const waitForDecisions = () => lastRequest;

// Requests are sent in order. `current` is the stored decision on `item` that the reviewer saw, or null.
function postDecision(queue, item, verdict, current) {
  const publish = (decision) =>
    decisionEvents.dispatchEvent(new CustomEvent("decision", { detail: { queue, item, decision } }));
  lastRequest = lastRequest.then(async () => {
    try {
      const { decision } = await postJson(queue.decisionsPath, {
        ...queue.selectFields(item),
        [queue.verdictField]: verdict,
        reviewer: getReviewerId(),
        expected_revision: current?.revision ?? "",
      });
      const text = decision ? `Saved as ${findAction(queue, decision).result}.` : "The decision was undone.";
      showToast(text, CONFIRMATION_DURATION_MS);
      publish(decision);
    } catch (error) {
      showToast(`Not saved. ${error.message}`);
      publish(error.status === 409 ? error.body.decision : current);
    }
  });
  return lastRequest;
}

export async function undoDecision(queue, decision) {
  const question = `Another reviewer ${findAction(queue, decision).result} this. Undo their decision?`;
  if (isOwnDecision(decision) || (await askConfirmation(queue.renderSubject(decision), question, "Undo it"))) {
    await postDecision(queue, decision, UNDECIDED, decision);
  }
}

// An accepted fact that `kgc update` has added can only leave the graph through another update.
async function requestRemoval(fact) {
  const question = "This fact is in the graph now. Mark it as wrong, so that the next update removes it?";
  const isConfirmed = await askConfirmation(SUGGESTIONS.renderSubject(fact), question, "Mark as wrong");
  if (isConfirmed) await postDecision(FINDINGS, fact, "remove", null);
}

export function renderDecisionStatus(queue, decision) {
  const { result, style } = findAction(queue, decision);
  const isPending = ["remove", "replace", "merge"].includes(decision.action);
  const notes = [
    !isOwnDecision(decision) && "by another reviewer",
    decision.applied ? "applied to the graph" : isPending && "at the next update",
  ];
  return h(
    "p.decision",
    {},
    h(`b.${style}`, {}, capitalize(result)),
    " ",
    h("small", {}, notes.filter(Boolean).join(", ")),
  );
}

export function renderUndoButton(queue, decision) {
  if (!decision.applied) return h("button", { onclick: () => undoDecision(queue, decision) }, "Undo");
  return queue === SUGGESTIONS && h("button", { onclick: () => requestRemoval(decision) }, "Remove…");
}

// The buttons of one card. After a decision the card stays where it is and shows the result.
export class DecisionControls {
  element = h("fieldset.actions");
  decision = null;
  isSaving = false;

  // `onDecide()` is called as soon as the reviewer decides, before the server has answered.
  constructor(queue, item, signal, onDecide) {
    Object.assign(this, { queue, item, onDecide });
    const handleDecision = ({ detail }) => {
      if (detail.queue === queue && queue.getKey(detail.item) === queue.getKey(item)) this.show(detail.decision);
    };
    decisionEvents.addEventListener("decision", handleDecision, { signal });
    this.#render();
  }

  get isUndecided() {
    return !this.decision && !this.isSaving;
  }

  get actions() {
    return this.queue.actions.filter(({ appliesTo }) => appliesTo?.(this.item) ?? true);
  }

  decide(action) {
    if (!this.isUndecided || !this.actions.includes(action)) return;
    this.isSaving = true;
    this.#render();
    postDecision(this.queue, this.item, action.verdict, null);
    this.onDecide?.();
  }

  // Shows the stored `decision`, or the buttons if it is null.
  show(decision) {
    Object.assign(this, { decision, isSaving: false });
    this.#render();
    guardAgainstClicks(this.element);
  }

  #render() {
    const { queue, decision, element } = this;
    const renderButton = (action) =>
      h(
        `button.${action.style}`,
        { onclick: () => this.decide(action) },
        action.label,
        h("kbd", { "aria-hidden": true }, action.key.toUpperCase()),
      );
    element.dataset.result = decision ? findAction(queue, decision).style : "";
    if (this.isSaving) setChildren(element, h("p.decision.note", {}, "Saving…"));
    else if (decision) setChildren(element, renderDecisionStatus(queue, decision), renderUndoButton(queue, decision));
    else setChildren(element, this.actions.map(renderButton));
  }
}
