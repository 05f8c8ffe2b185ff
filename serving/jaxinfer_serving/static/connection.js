// Keeps the page in touch with a server that may be loading, restarting, or asking for a key.

import { call } from "./api.js";
import { element } from "./dom.js";

const PERIOD_MS = 2000;

/** `onChange` gets what the server says of itself, or null when it cannot be used. Returns a check to make at once. */
export function stayConnected(onChange) {
  let connected = false;
  let started = null; // when the server did, so that a quick restart is noticed too

  async function check() {
    try {
      const models = (await (await call("v1/models")).json()).data;
      if (connected && models[0].created === started) return;
      const props = await (await call("props")).json();
      [connected, started] = [true, models[0].created];
      element("notice").hidden = element("key-form").hidden = true;
      onChange({ models: models.map((model) => model.id), props });
    } catch (error) {
      connected = false;
      onChange(null);
      element("key-form").hidden = error.status !== 401;
      Object.assign(element("notice"), { hidden: false, textContent: explain(error) });
    }
  }

  async function poll() {
    if (element("key-form").hidden && !document.hidden) await check();
    setTimeout(poll, PERIOD_MS);
  }

  element("key-form").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", element("key").value.trim());
    check();
  };
  check().then(() => setTimeout(poll, PERIOD_MS));
  return check;
}

function explain(error) {
  if (error.status !== 401) return error.status ? error.message : "The server cannot be reached. Trying again…";
  return sessionStorage.getItem("key") ? "That key is wrong. Try another." : "This server needs its API key.";
}
