// DOM helpers. Strings become text nodes and are never parsed as markup.

const TOAST_DURATION_MS = 5000;
const CLICK_GUARD_MS = 600; // longer than the interval of a double tap

// Creates an element from `tag`, such as "div.card". The name follows the hyperscript convention.
export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("aria-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  return setChildren(element, children);
}

// Replaces the children of `element`, flattening arrays and dropping falsy values. Returns `element`.
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function formatPercent(probability) {
  if (probability < 0.01) return "<1%";
  return probability > 0.99 ? ">99%" : `${Math.round(100 * probability)}%`;
}

// Returns the URL fragment of `page`, with the non-empty `fields` as its query string.
export function buildRoute(page, fields = {}) {
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  return `#/${page}${query && "?"}${query}`;
}

export const renderEntityLink = (id, name) =>
  h("a.entity", { href: buildRoute("entity", { id }), title: id, dir: "auto" }, name);
export const renderLoading = (text) => h("p.state.loading", { role: "status" }, text);
export const renderEmptyState = (text) => h("p.state", {}, text);

export function renderError(error, retry) {
  return h(
    "div.state.error",
    { role: "alert" },
    h("p", {}, error.message),
    error.status !== 422 && h("button", { onclick: retry }, "Try again"),
  );
}

// Returns a container that shows `text` until `load()` resolves to its content, or an error with a retry button.
export function renderAsync(text, load) {
  const container = h("div");
  (async function loadContent() {
    setChildren(container, renderLoading(text));
    setChildren(container, await load().catch((error) => renderError(error, loadContent)));
  })();
  return container;
}

// Returns a button that runs the async `loadMore()`, and is disabled meanwhile.
export function renderMoreButton(text, loadMore) {
  async function handleClick() {
    button.disabled = true;
    await loadMore().catch((error) => showToast(error.message));
    button.disabled = false;
  }
  const button = h("button.more", { type: "button", onclick: handleClick }, text);
  return button;
}

// Disables `fieldset` briefly. Call it when its buttons appear or move, since a click may be meant for what was there.
export function guardAgainstClicks(fieldset) {
  fieldset.disabled = true;
  clearTimeout(fieldset.guardTimer);
  fieldset.guardTimer = setTimeout(() => (fieldset.disabled = false), CLICK_GUARD_MS);
}

// Shows a modal dialog about the element `subject`, and resolves to whether the user chose the button with `label`.
export function askConfirmation(subject, question, label) {
  const dialog = h(
    "dialog",
    { role: "alertdialog", "aria-label": question },
    h("div.subject", { inert: true }, subject),
    h("p", {}, question),
    h(
      "div.row",
      {},
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button.primary", { onclick: () => dialog.close("confirmed") }, label),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "confirmed");
    }),
  );
}

let toastTimer;
export function showToast(text, durationMs = TOAST_DURATION_MS) {
  const element = setChildren(document.getElementById("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren(element), durationMs);
}
