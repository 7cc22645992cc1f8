// All the conversations. Every change goes through here, to the database and to the other tabs.

import { signal } from "../lib/signal.js";
import { Conversation } from "./conversation.js";
import { erase, readConversations, visitMessages } from "./database.js";

export const conversations = new Map();
// Each gives the conversation. The first also gives the fields that changed.
export const conversationChanged = signal();
export const conversationDeleted = signal();
export const allSaved = signal();

const tabs = new BroadcastChannel("hf2q");

tabs.onmessage = ({ data: { id, isDeleted, fields, messages } }) => {
  if (isDeleted) return forget(conversations.get(id));
  if (!conversations.has(id) && fields.id) conversations.set(id, new Conversation(fields));
  const conversation = conversations.get(id);
  if (!conversation) return;
  // Each tab stays on its own branch.
  Object.assign(conversation.record, fields, { leaf: conversation.record.leaf });
  for (const message of messages) conversation.messages.set(message.id, message);
  conversationChanged.emit(conversation, fields);
};

export async function loadList() {
  for (const record of (await readConversations()) ?? []) {
    if (!conversations.has(record.id)) conversations.set(record.id, new Conversation(record));
  }
}

export const hasUnsaved = () => [...conversations.values()].some((conversation) => !conversation.isSaved);

async function save(conversation) {
  const saved = await conversation.save();
  if (saved) tabs.postMessage({ id: conversation.id, ...saved });
  if (saved && !hasUnsaved()) allSaved.emit();
}

export function change(conversation, fields, messages = []) {
  if (conversations.get(conversation.id) !== conversation) return;
  conversation.change(fields, messages);
  conversationChanged.emit(conversation, fields);
  return save(conversation);
}

export function add(conversation, messages = []) {
  conversations.set(conversation.id, conversation);
  return change(conversation, { ...conversation.record }, messages);
}

function forget(conversation) {
  if (conversations.delete(conversation?.id)) conversationDeleted.emit(conversation);
}

// Gives a function that brings it back.
export async function remove(conversation) {
  await conversation.load();
  forget(conversation);
  await erase(conversation.id);
  tabs.postMessage({ id: conversation.id, isDeleted: true });
  // What did not fit before may fit now.
  await Promise.all([...conversations.values()].map(save));
  return () => add(conversation, [...conversation.messages.values()]);
}

// By the id of each conversation that has the words: the text around them, or nothing if they are in its title.
export async function search(query) {
  const pattern = new RegExp(query.replace(/[^\p{L}\p{N}\s]/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`), "iu");
  const found = new Map();
  const visit = (id, { text }) => {
    const at = found.has(id) ? -1 : text.search(pattern);
    if (at >= 0) found.set(id, (at > 15 ? "…" : "") + text.slice(Math.max(0, at - 15), at + 80));
  };
  for (const { id, record, messages } of conversations.values()) {
    if (pattern.test(record.title)) found.set(id, "");
    for (const message of messages.values()) visit(id, message);
  }
  await visitMessages(visit);
  return found;
}
