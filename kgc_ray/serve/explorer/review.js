// The review page: a queue of cards, and the decisions that the server stores.

import { getBlob } from "./api.js";
import { CardQueue } from "./card_queue.js";
import { buildRoute, capitalize, formatNumber, h, setChildren, showToast } from "./dom.js";
import { DecisionHistory } from "./history.js";
import { QUEUES } from "./queues.js";
import { renderRelationSelect } from "./relations.js";

const POLL_INTERVAL_MS = 4000; // between checks for the decisions of other reviewers
const DOUBLE_PRESS_MS = 300; // a decision key that is pressed again within this interval is ignored
const DOWNLOAD_TIMEOUT_MS = 60000; // lifetime of a download's object URL

export async function renderReviewPage(fields, model, signal) {
  const queue = QUEUES.find(({ name }) => name === (fields.queue ?? model.review_queue)) ?? QUEUES[0];
  const cards = new CardQueue(queue, fields.relation, signal);
  const { sidebar, history } = await createSidebar(queue, signal);
  cards.refresh();
  const pollTimer = setInterval(() => {
    if (signal.aborted) clearInterval(pollTimer);
    else if (!document.hidden) Promise.allSettled([cards.poll(), history.reload()]);
  }, POLL_INTERVAL_MS);

  const shortcuts = [
    ...queue.actions.map((action) => ({ ...action, run: () => cards.decideSelected(action) })),
    { key: "j", label: "next", run: () => cards.moveSelection(1), isRepeatable: true },
    { key: "k", label: "previous", run: () => cards.moveSelection(-1), isRepeatable: true },
    { key: "u", label: "undo", run: () => cards.undoLatest().catch((error) => showToast(error.message)) },
  ];
  listenToShortcuts(shortcuts, signal);

  const relationSelect = renderRelationSelect(fields.relation, h("option", { value: "" }, "Every relation"));
  relationSelect.onchange = () =>
    (location.hash = buildRoute("review", { queue: queue.name, relation: relationSelect.value }));
  const renderTab = ({ name, title }) =>
    h("a", { href: buildRoute("review", { queue: name }), "aria-current": name === queue.name && "page" }, title);
  const renderHint = ({ key, label }) => h("span", {}, h("kbd", {}, key.toUpperCase()), ` ${label.toLowerCase()}`);
  return [
    h("div.heading", {}, h("h1", {}, "Review"), h("div.tabs", {}, QUEUES.map(renderTab))),
    h("p.note", {}, queue.introduction),
    h(
      "div.toolbar",
      {},
      queue.hasRelations && relationSelect,
      h("p.keys", {}, shortcuts.map(renderHint)),
      h("button.more.narrow-only", { onclick: () => sidebar.scrollIntoView() }, "Decisions ↓"),
    ),
    h("div.columns", {}, cards.element, sidebar),
  ];
}

function listenToShortcuts(shortcuts, signal) {
  let previous = {};
  function handleKey(event) {
    const shortcut = shortcuts.find(({ key }) => key === event.key.toLowerCase());
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (!shortcut || hasModifier || event.target.closest("input, select") || document.querySelector("dialog")) return;
    const isDoublePress = shortcut === previous.shortcut && event.timeStamp - previous.time < DOUBLE_PRESS_MS;
    previous = { shortcut, time: event.timeStamp };
    if (shortcut.isRepeatable || !(event.repeat || isDoublePress)) shortcut.run();
  }
  document.addEventListener("keydown", handleKey, { signal });
}

async function createSidebar(queue, signal) {
  const heading = h("h2");
  const onclick = () => downloadFile(queue.download.fileName).catch((error) => showToast(error.message));
  const downloadButton = h("button", { onclick }, queue.download.label);
  const searchInput = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter decisions" });
  const verdictSelect = h(
    "select",
    { "aria-label": "Verdict" },
    h("option", { value: "" }, "All"),
    queue.actions.map(({ verdict, result }) => h("option", { value: verdict }, capitalize(result))),
  );
  const details = h("div");
  const history = new DecisionHistory(queue, {}, signal, ({ counts }) => {
    const labels = queue.actions.map(({ verdict, result }) => `${formatNumber(counts[verdict] ?? 0)} ${result}`);
    setChildren(heading, labels.join(", "));
    details.hidden = !Object.keys(counts).length;
  });
  searchInput.oninput = verdictSelect.onchange = () => {
    history.filter = { q: searchInput.value, verdict: verdictSelect.value };
    history.reload().catch((error) => showToast(error.message));
  };
  await history.reload();
  setChildren(
    details,
    h(
      "p.note",
      {},
      "The graph changes only when you run:",
      h("code", {}, "kgc update MODEL --reviewed --out MODEL --force"),
    ),
    downloadButton,
    h("div.filters", {}, searchInput, verdictSelect),
    history.element,
  );
  return { sidebar: h("section.decided", {}, heading, details), history };
}

async function downloadFile(fileName) {
  const href = URL.createObjectURL(await getBlob(`review/${fileName}`));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT_MS);
}
