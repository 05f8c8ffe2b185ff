// Conversations, in this browser's IndexedDB. Each is { id, updated, messages }; reply.js describes a reply.

const VERSION = 1;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const otherTabs = new BroadcastChannel("jaxinfer");
let database = null;

async function conversations(mode) {
  if (!database) {
    const request = indexedDB.open("jaxinfer", VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore("conversations", { keyPath: "id" });
    database = result(request);
  }
  return (await database).transaction("conversations", mode).objectStore("conversations");
}

async function write(change) {
  const store = await conversations("readwrite");
  change(store);
  await new Promise((resolve, reject) => {
    store.transaction.oncomplete = resolve;
    store.transaction.onabort = () => reject(store.transaction.error); // as when the disk is full
  });
}

export const loadAll = async () => result((await conversations("readonly")).getAll());

export async function save(conversation) {
  await write((store) => store.put(conversation));
  otherTabs.postMessage({ id: conversation.id, conversation });
}

export async function remove(id) {
  await write((store) => store.delete(id));
  otherTabs.postMessage({ id });
}

/** `listener` gets the id that another tab has changed, and the conversation unless it was deleted. */
export function onChangeElsewhere(listener) {
  otherTabs.onmessage = ({ data }) => listener(data.id, data.conversation);
}
