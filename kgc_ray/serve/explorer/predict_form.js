// The form of the prediction page. Submitting it writes the query to the URL fragment.

import { buildRoute, h, setChildren } from "./dom.js";
import { findRelation, renderRelationSelect } from "./relations.js";
import { renderSearchBox } from "./search.js";

const MAX_NAME_LENGTH = 2000; // characters, as in the server's schema
const MAX_DESCRIPTION_LENGTH = 20000; // characters, as in the server's schema
const MODE_LABELS = new Map([
  ["known", "An entity of the graph"],
  ["new", "A new entity"],
  ["pair", "How two entities are related"],
]);

export const getMode = (fields) => (fields.name ? "new" : fields.other ? "pair" : "known");

const renderLabel = (text, control) => h("label", {}, h("span", {}, text), control);

// `getValue()` returns the id of the chosen entity, or else the typed text.
function createEntityField(label, entity, text, onChange) {
  let selectedId = entity?.id;
  const searchBox = renderSearchBox({
    label: "Name or id",
    value: entity?.name ?? text,
    onType: () => (selectedId = null),
    onSelect(match) {
      selectedId = match.id;
      input.value = match.name;
      onChange();
    },
  });
  const input = searchBox.firstChild;
  input.required = true;
  input.setAttribute("aria-label", label);
  return { element: renderLabel(label, searchBox), input, getValue: () => selectedId ?? input.value };
}

// `entity` and `other` are the entities that `fields` names, or null where it names none.
export function renderPredictForm(fields, entity, other, model) {
  const entityField = createEntityField("Entity", entity, fields.entity, updateForm);
  const otherField = createEntityField("Second entity", other, fields.other, updateForm);
  const nameInput = h("input", { name: "name", value: fields.name ?? "", required: true, maxLength: MAX_NAME_LENGTH });
  const descriptionInput = h("textarea", {
    name: "description",
    value: fields.description ?? "",
    maxLength: MAX_DESCRIPTION_LENGTH,
  });
  const relationSelect = renderRelationSelect(fields.relation);
  const [tailQuestion, headQuestion] = [h("bdi"), h("bdi")];
  const renderRadio = (name, value, checked, text) =>
    h("label", {}, h("input", { type: "radio", name, value, checked }), text);
  const questionChoices = h(
    "div.choices.questions",
    { role: "radiogroup", "aria-label": "Question" },
    renderRadio("find", "tail", fields.find !== "head", tailQuestion),
    renderRadio("find", "head", fields.find === "head", headQuestion),
  );
  const timeInput = h("input", {
    type: model.has_time_steps ? "number" : "date",
    name: "time",
    value: fields.time ?? model.latest_time ?? "",
    required: true,
  });
  // Each group of controls, with the modes that use it.
  const groups = [
    [["known", "pair"], entityField.element],
    [["pair"], otherField.element],
    [["new"], renderLabel("New entity name", nameInput), renderLabel("New entity description", descriptionInput)],
    [["known", "new"], renderLabel("Relation", relationSelect), questionChoices],
  ].map(([modes, ...controls]) => ({ modes, element: h("fieldset.row", {}, controls) }));

  const renderModeRadio = ([value, text]) => renderRadio("mode", value, value === getMode(fields), text);
  const form = h(
    "form.card",
    { onsubmit: handleSubmit, oninput: updateForm },
    h("div.choices", {}, [...MODE_LABELS].map(renderModeRadio)),
    groups.map(({ element }) => element),
    h(
      "div.row",
      {},
      model.has_times && renderLabel(model.has_time_steps ? "Step" : "Day", timeInput),
      h("button.primary", {}, "Ask"),
    ),
  );

  function updateForm() {
    const mode = form.elements.mode.value;
    for (const { modes, element } of groups) element.hidden = element.disabled = !modes.includes(mode);
    const name = (mode === "new" ? nameInput : entityField.input).value.trim() || "the entity";
    const relationName = findRelation(relationSelect.value).name;
    setChildren(tailQuestion, `What completes “${name} ${relationName} …”?`);
    setChildren(headQuestion, `What completes “… ${relationName} ${name}”?`);
  }

  function handleSubmit(event) {
    event.preventDefault();
    const { mode, ...formFields } = Object.fromEntries(new FormData(form));
    location.hash = buildRoute("ask", {
      entity: mode !== "new" && entityField.getValue(),
      other: mode === "pair" && otherField.getValue(),
      ...formFields,
    });
  }

  updateForm();
  return form;
}
