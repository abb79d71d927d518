// The router: the URL fragment selects the page.

import { getJson, hasToken, storeToken } from "./api.js";
import { buildRoute, h, renderEmptyState, renderError, renderLoading, setChildren } from "./dom.js";
import { renderEntityPage } from "./entity.js";
import { renderHomePage } from "./home.js";
import { renderPredictPage } from "./predict.js";
import { loadRelations } from "./relations.js";
import { renderReviewPage } from "./review.js";
import { renderSearchBox } from "./search.js";

const PAGES = new Map([
  ["", renderHomePage],
  ["entity", renderEntityPage],
  ["ask", renderPredictPage],
  ["review", renderReviewPage],
]);
const main = document.querySelector("main");
let navigation; // the AbortController of the current page

async function renderRoute() {
  navigation?.abort();
  const { signal } = (navigation = new AbortController());
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === buildRoute(name === "entity" ? "" : name) && "page");
  }
  document.title = "kgc-ray";
  setChildren(main, renderLoading("Loading…"));
  const renderPage = PAGES.get(name) ?? (() => renderEmptyState("There is no such page."));
  const content = await Promise.all([getJson("model"), loadRelations()])
    .then(([model]) => renderPage(Object.fromEntries(new URLSearchParams(query)), model, signal))
    .catch((error) => (error.status === 401 ? renderTokenForm() : renderError(error, renderRoute)));
  if (signal.aborted) return;
  setChildren(main, content);
  scrollTo(0, 0);
}

function renderTokenForm() {
  const input = h("input", { type: "password", required: true, autofocus: true, pattern: "[ -~]+" });
  function handleSubmit(event) {
    event.preventDefault();
    storeToken(input.value.trim());
    renderRoute();
  }
  return h(
    "form.card",
    { onsubmit: handleSubmit },
    hasToken() && h("p.error", { role: "alert" }, "That token is wrong."),
    h(
      "div.row",
      {},
      h("label", {}, h("span", {}, "This server needs its token"), input),
      h("button.primary", {}, "Open"),
    ),
  );
}

const searchBox = renderSearchBox({
  label: "Search entities",
  onSelect(entity, input) {
    input.value = "";
    input.blur();
    location.hash = buildRoute("entity", { id: entity.id });
  },
});
setChildren(document.getElementById("search"), searchBox);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select")) return;
  event.preventDefault();
  searchBox.firstChild.focus();
});
addEventListener("hashchange", renderRoute);
renderRoute();
