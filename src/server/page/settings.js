// The model, the mode, the system message and the sampling settings. A chat keeps those of its latest reply.

import { byId } from "./dom.js";

const form = byId("settings-form");
let models = [];
let wantedModel; // A chat may be opened before the models are listed.

// A model that is no longer served gives way to the first that is.
function chooseModel() {
  const model = models.find(({ id }) => id === wantedModel) ?? models[0];
  if (!model) return;
  form.elements.model.value = model.id;
  if (model.has_chat_template === false) form.elements.mode.value = "text";
}

export function offerModels(served) {
  models = served;
  form.elements.model.replaceChildren(...models.map(({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id)));
  chooseModel();
}

export const current = () => Object.fromEntries(new FormData(form));

export function restore(settings) {
  for (const field of form.elements) field.value = settings[field.name] ?? field.value;
  wantedModel = settings.model ?? wantedModel;
  chooseModel();
}

// What the API is told. An empty field is left to the server.
export function parametersOf({ model, mode, system, ...sampling }) {
  const filled = Object.entries(sampling).filter(([, value]) => value !== "");
  return { model, ...Object.fromEntries(filled.map(([name, value]) => [name, Number(value)])) };
}

// The browser can point at a bad field only if its panel is shown.
export function validate() {
  if (!form.checkValidity() && !form.offsetParent) byId("settings").showPopover();
  return form.reportValidity();
}

form.elements.model.onchange = ({ target }) => restore({ model: target.value });
