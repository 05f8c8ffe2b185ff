import { call, streamChat } from "./api.js";
import { Reply } from "./reply.js";

const COMMON = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty", "dry_multiplier", "max_tokens", "seed"];
const element = (id) => document.getElementById(id);

let history = [];
let running = null; // the AbortController of the reply being written

function showSettings(params) {
  const rare = Object.keys(params).filter((name) => typeof params[name] === "number" && !COMMON.includes(name));
  const field = (name) => {
    const [label, input] = [document.createElement("label"), document.createElement("input")];
    Object.assign(input, { name, type: "number", step: "any", defaultValue: params[name] ?? "", placeholder: "auto" });
    label.append(name, input);
    return label;
  };
  element("common").replaceChildren(...COMMON.map(field));
  element("rare").replaceChildren(...rare.map(field));
}

function changedSettings() {
  const inputs = [...element("sampler").querySelectorAll("input")];
  const changed = inputs.filter((input) => input.value !== "" && input.value !== input.defaultValue);
  return Object.fromEntries(changed.map((input) => [input.name, input.valueAsNumber]));
}

async function connect() {
  try {
    const props = await (await call("props")).json();
    const models = await (await call("v1/models")).json();
    element("model").textContent = models.data[0].id;
    showSettings(props.default_generation_settings.params);
    element("notice").hidden = element("key-form").hidden = true;
    element("send").disabled = false;
  } catch (error) {
    Object.assign(element("notice"), { hidden: false, textContent: error.message });
    if (error.status === 401) element("key-form").hidden = false;
    else setTimeout(connect, 1000);
  }
}

function keepingBottomInView(change) {
  const box = element("scroller");
  const atBottom = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atBottom) box.scrollTop = box.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  element("send").hidden = Boolean(running);
  element("stop").hidden = !running;
}

async function send(text) {
  const turns = history; // "New chat" replaces the list, and this reply must not land in the new one
  const question = { role: "user", content: text };
  const system = element("system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns, question];

  element("log").append(Object.assign(document.createElement("article"), { className: "user", textContent: text }));
  const reply = new Reply(element("log"));
  reply.root.scrollIntoView();
  setRunning(new AbortController());
  try {
    const body = { ...changedSettings(), messages, logprobs: true, top_logprobs: 5 };
    for await (const chunk of streamChat(body, running.signal)) {
      keepingBottomInView(() => chunk.choices.forEach((choice) => reply.add(choice)));
    }
  } catch (error) {
    if (running.signal.aborted) {
      reply.note("stopped");
    } else {
      keepingBottomInView(() => reply.fail(error.message));
      element("prompt").value ||= text;
    }
  }
  if (reply.content) turns.push(question, { role: "assistant", content: reply.content });
  setRunning(null);
}

element("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = element("prompt").value;
  if (running || element("send").disabled || !text.trim()) return;
  element("prompt").value = "";
  send(text);
};
element("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("composer").requestSubmit();
};
element("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", element("key").value.trim());
  connect();
};
element("clear").onclick = () => {
  running?.abort();
  history = [];
  element("log").replaceChildren();
  element("prompt").focus();
};
element("stop").onclick = () => running?.abort();
element("sampler").onsubmit = (event) => event.preventDefault();
element("colour").onchange = (event) => document.body.classList.toggle("coloured", event.target.checked);
element("toggle-settings").onclick = () => (element("settings").hidden = !element("settings").hidden);
element("settings").hidden = matchMedia("(max-width: 760px)").matches;
connect();
