// The side panel. Only what the user has changed is kept and sent, so the rest follows the server's defaults.

import { element, make } from "./dom.js";

const STORED_AS = "jaxinfer-settings-1";
const COMMON = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty", "dry_multiplier", "max_tokens", "seed"];
const FIXED = ["n", "logprobs", "prompt_logprobs"]; // the page asks for one reply, with its alternatives

const saved = { system: "", coloured: false, model: "", sampling: {}, ...JSON.parse(localStorage.getItem(STORED_AS)) };

function remember(changes) {
  localStorage.setItem(STORED_AS, JSON.stringify(Object.assign(saved, changes)));
}

const inputs = () => [...element("sampler").querySelectorAll("input")];
const changed = () => inputs().filter((input) => input.value.trim() !== "" && input.value !== input.defaultValue);

function numberIn(input) {
  const text = input.value.trim();
  return /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i.test(text) && !/[1-9]\d*,\d{3}$/.test(text) // 1,000 could be either
    ? Number(text.replace(",", "."))
    : NaN;
}

function markInvalid() {
  const invalid = changed().filter((input) => !Number.isFinite(numberIn(input)));
  for (const input of inputs()) {
    input.ariaInvalid = invalid.includes(input);
    input.setCustomValidity(invalid.includes(input) ? `${input.name} must be a number, such as 0.7` : "");
  }
  return invalid;
}

export function showSettings(models, params) {
  element("model").replaceChildren(...models.map((name) => new Option(name, name, false, name === saved.model)));
  const field = (name) => {
    const input = make("input", { name, defaultValue: params[name] ?? "", placeholder: "auto", autocomplete: "off" });
    input.value = saved.sampling[name] ?? input.defaultValue;
    return make("label", {}, name, input);
  };
  const isRare = (name) => typeof params[name] === "number" && ![...COMMON, ...FIXED].includes(name);
  element("common").replaceChildren(...COMMON.map(field));
  element("rare").replaceChildren(...Object.keys(params).filter(isRare).map(field));
  markInvalid();
}

/** False if a field holds no number. That field is then shown. */
export function settingsAreValid() {
  const [invalid] = markInvalid();
  if (!invalid) return true;
  showPanel(true);
  invalid.closest("details")?.setAttribute("open", "");
  invalid.reportValidity();
  return false;
}

export function requestFor(messages) {
  const system = saved.system.trim() ? [{ role: "system", content: saved.system.trim() }] : [];
  const sampling = Object.fromEntries(changed().map((input) => [input.name, numberIn(input)]));
  const model = element("model").value;
  return { ...sampling, model, messages: [...system, ...messages], logprobs: true, top_logprobs: 5 };
}

function showPanel(shown) {
  element("settings").hidden = !shown;
  element("toggle-settings").ariaExpanded = shown;
}

function showColours() {
  document.body.classList.toggle("coloured", saved.coloured);
}

element("system").value = saved.system;
element("system").oninput = (event) => remember({ system: event.target.value });
element("model").onchange = (event) => remember({ model: event.target.value });
element("colour").checked = saved.coloured;
element("colour").onchange = (event) => {
  remember({ coloured: event.target.checked });
  showColours();
};
element("sampler").oninput = () => {
  markInvalid();
  remember({ sampling: Object.fromEntries(changed().map((input) => [input.name, input.value])) });
};
element("sampler").onreset = () => {
  remember({ sampling: {} });
  setTimeout(markInvalid); // once the fields have their defaults
};
element("sampler").onsubmit = (event) => event.preventDefault();
element("toggle-settings").onclick = () => showPanel(element("settings").hidden);
showPanel(!matchMedia("(max-width: 760px)").matches);
showColours();
