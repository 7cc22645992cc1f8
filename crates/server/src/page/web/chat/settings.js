// The dialog with a conversation's system prompt and sampling. Each change is kept at once.

import { SAMPLING } from "../data/records.js";
import { byId, element } from "../lib/dom.js";
import { configure } from "./actions.js";
import { modelFor } from "./model-choice.js";

const inputs = Object.entries(SAMPLING).map(([name, { label, ...range }]) => {
  const input = element("input", { type: "number", name, placeholder: "default", ...range });
  byId("sampling").append(element("label", {}, label, input));
  return input;
});

// A dot on the button shows that something is set.
export function markSettings({ record: { system, sampling, thinking } }) {
  byId("open-settings").classList.toggle("set", Boolean(system) || Object.keys(sampling).length > 0 || !thinking);
}

export function openSettings(conversation) {
  const { system, sampling, thinking } = conversation.record;
  byId("system").value = system;
  byId("thinking").checked = thinking;
  byId("thinking-row").hidden = thinking && !modelFor(conversation)?.thinks;
  for (const input of inputs) input.value = sampling[input.name] ?? "";
  const keep = (fields) => {
    configure(conversation, fields);
    markSettings(conversation);
  };
  const keepSampling = () => {
    const filled = inputs.filter((input) => input.value && input.validity.valid);
    keep({ sampling: Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber])) });
  };
  byId("system").oninput = ({ target }) => keep({ system: target.value });
  byId("thinking").onchange = ({ target }) => keep({ thinking: target.checked });
  byId("sampling").oninput = keepSampling;
  byId("reset-settings").onclick = () => {
    for (const input of inputs) input.value = "";
    keepSampling();
  };
  byId("settings").showModal();
}
