// The browser's database. Each change is one transaction that touches only its own records and fields.

import { signal } from "../lib/signal.js";
import { VERSION } from "./records.js";

export const storeFailed = signal();
let opening;

const done = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Keys are [conversation, name], and any array sorts after every name.
const keysOf = (conversation) => IDBKeyRange.bound([conversation], [conversation, []]);

async function open() {
  const request = indexedDB.open("hf2q", VERSION);
  request.onupgradeneeded = () => {
    for (const name of ["conversations", "messages", "drafts"]) request.result.createObjectStore(name);
  };
  const database = await done(request);
  database.onclose = () => (opening = null);
  database.onversionchange = () => {
    database.close();
    opening = null;
  };
  return database;
}

// Gives what `work` returns once that is stored, or undefined if it failed.
async function transact(mode, work) {
  try {
    const transaction = (await (opening ??= open())).transaction(["conversations", "messages", "drafts"], mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries([...transaction.objectStoreNames].map((name) => [name, transaction.objectStore(name)]));
    const [result] = await Promise.all([work(stores), ended]);
    return result ?? true;
  } catch (fault) {
    storeFailed.emit(fault);
  }
}

export const readConversations = () => transact("readonly", ({ conversations }) => done(conversations.getAll()));

export const readMessages = (id) => transact("readonly", ({ messages }) => done(messages.getAll(keysOf(id))));

// One at a time, since all the images together may not fit in memory.
export const visitMessages = (visit) => transact("readonly", ({ messages }) => {
  messages.openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (!cursor) return;
    visit(cursor.key[0], cursor.value);
    cursor.continue();
  };
});

// Only a whole record makes a conversation, so that a late write does not bring back one that was deleted.
export const writeChanges = (id, fields, changed) => transact("readwrite", async ({ conversations, messages }) => {
  const stored = await done(conversations.get(id));
  if (!stored && !fields.id) return;
  conversations.put({ ...stored, ...fields }, id);
  for (const message of changed) messages.put(message, [id, message.id]);
});

export const erase = (id) => transact("readwrite", ({ conversations, messages, drafts }) => {
  conversations.delete(id);
  messages.delete(keysOf(id));
  drafts.delete(keysOf(id));
});

export const readDraftPart = (id, name) => transact("readonly", async ({ drafts }) => ({ value: await done(drafts.get([id, name])) }));

// Undefined removes it.
export const writeDraftPart = (id, name, value) => transact("readwrite", ({ drafts }) => {
  if (value === undefined) drafts.delete([id, name]);
  else drafts.put(value, [id, name]);
});
