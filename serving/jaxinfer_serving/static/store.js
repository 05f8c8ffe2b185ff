// Conversations, in this browser's IndexedDB. Each is { id, updated, messages }; reply.js describes a reply.

const VERSION = 1;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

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
export const save = (conversation) => write((store) => store.put(conversation));
export const remove = (id) => write((store) => store.delete(id));
