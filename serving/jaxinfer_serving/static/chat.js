// The conversations: which is shown, and asking, retrying and editing in it.

import { streamChat } from "./api.js";
import { onQuestion } from "./composer.js";
import { stayConnected } from "./connection.js";
import { element } from "./dom.js";
import { MessageView } from "./message.js";
import { newReply, ReplyWriter } from "./reply.js";
import { requestFor, settingsAreValid, showSettings } from "./settings.js";
import * as store from "./store.js";

const SAVE_PERIOD_MS = 1000; // while a reply is being written

const newConversation = (messages = []) => ({ id: `${Date.now()}-${Math.random()}`, updated: Date.now(), messages });

const stored = (await store.loadAll().catch(reportStorage)) ?? [];
const conversations = new Map(stored.map((each) => [each.id, each]));
let current = null;
let running = null; // the AbortController of the reply being written
let connected = false;

function reportStorage(error) {
  const textContent = `This browser cannot keep conversations: ${error.message}`;
  Object.assign(element("storage"), { hidden: false, textContent });
}

function save(conversation) {
  conversation.updated = Date.now();
  if (conversations.has(conversation.id)) return store.save(conversation).catch(reportStorage);
}

function showList() {
  const title = ({ messages: [first] }) => (first ? first.content.trim().slice(0, 60) || "An image" : "New chat");
  const listed = [...new Set([current, ...conversations.values()])].sort((a, b) => b.updated - a.updated);
  element("chats").replaceChildren(...listed.map((each) => new Option(title(each), each.id, false, each === current)));
}

/** Returns the view of the last message. */
function show(conversation) {
  current = conversation;
  if (current.messages.length) conversations.set(current.id, current);
  sessionStorage.setItem("conversation", current.id);
  showList();

  const actions = (index) => ({ retry: () => retry(index), edit: (text) => edit(index, text) });
  const views = current.messages.map((message, index) => new MessageView(message, actions(index)));
  element("log").replaceChildren(...views.map((view) => view.root));
  element("scroller").scrollTop = element("scroller").scrollHeight;
  return views.at(-1);
}

function switchTo(conversation) {
  running?.abort();
  show(conversation ?? newConversation());
}

function showState() {
  element("send").disabled = Boolean(running) || !connected;
  element("stop").hidden = !running;
  element("log").ariaBusy = Boolean(running);
}

const mayAsk = () => connected && !running && settingsAreValid();

/** The conversation before message `index`. If that would drop a later question, the old one stays in the list. */
function upTo(index) {
  const kept = current.messages.slice(0, index);
  const dropsQuestions = current.messages.slice(index + 1).some((message) => message.role === "user");
  return dropsQuestions ? newConversation(structuredClone(kept)) : Object.assign(current, { messages: kept });
}

function retry(index) {
  if (mayAsk()) answer(upTo(index));
}

function edit(index, content) {
  const message = current.messages[index];
  if (message.role === "assistant" && !running) {
    Object.assign(message, { content, pieces: [], tokens: 0, rate: null, note: "edited", error: "" });
    show(current);
    save(current);
  } else if (mayAsk()) {
    answer(upTo(index), { ...message, content });
  }
}

/** As the server takes them. A question that was refused would be refused again, so it is left out. */
function onTheWire(messages) {
  const refused = (reply) => reply?.error && !reply.content;
  const kept = messages.filter((each, index) => (each.role === "user" ? !refused(messages[index + 1]) : each.content));
  return kept.map(({ role, content, images }) => {
    const parts = (images ?? []).map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content };
  });
}

async function answer(conversation, ...question) {
  conversation.messages.push(...question);
  const [request, reply] = [requestFor(onTheWire(conversation.messages)), newReply()];
  conversation.messages.push(reply);
  const [view, writer] = [show(conversation), new ReplyWriter(reply)];
  let frame = null;
  const draw = () => {
    frame = null;
    keepingBottomInView(() => view.update());
  };

  running = new AbortController();
  showState();
  element("prompt").focus();
  save(conversation);
  const saving = setInterval(() => save(conversation), SAVE_PERIOD_MS);
  try {
    for await (const chunk of streamChat(request, running.signal)) {
      writer.add(chunk);
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    if (running.signal.aborted) {
      reply.note = "stopped";
    } else {
      reply.error = error.message;
      checkConnection();
    }
  }
  clearInterval(saving);
  cancelAnimationFrame(frame);
  await save(conversation);
  running = null;
  draw();
  showState();
}

function keepingBottomInView(change) {
  const box = element("scroller");
  const atBottom = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atBottom) box.scrollTop = box.scrollHeight;
}

const checkConnection = stayConnected((server) => {
  connected = Boolean(server);
  if (server) {
    showSettings(server.models, server.props.default_generation_settings.params);
    element("attach").hidden = !server.props.modalities.vision;
  }
  showState();
});

// Without this, a tab would save its stale copy of a conversation over what another had added.
store.onChangeElsewhere((id, conversation) => {
  if (id === current.id && running) return;
  if (conversation) conversations.set(id, conversation);
  else conversations.delete(id);
  if (id === current.id) switchTo(conversation);
  else showList();
});

onQuestion((question) => mayAsk() && Boolean(answer(current, question)));
element("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
element("chats").onchange = (event) => switchTo(conversations.get(event.target.value));
element("clear").onclick = () => {
  switchTo(null);
  element("prompt").focus();
};
element("delete").onclick = () => {
  if (!current.messages.length || !confirm("Delete this conversation?")) return;
  conversations.delete(current.id);
  store.remove(current.id).catch(reportStorage);
  switchTo(null);
};
switchTo(conversations.get(sessionStorage.getItem("conversation")));
