// What has been typed, attached or set, and not yet sent.

import { readDraftPart, writeDraftPart } from "./database.js";

// This tab's own, which another tab's draft never replaces.
const parts = new Map();

const ownerOf = (conversation) => (conversation.isNew ? "new" : conversation.id);

// `name` is text, attachments or settings.
export async function readDraft(conversation, name) {
  const key = `draft ${ownerOf(conversation)} ${name}`;
  return parts.get(key) ?? sessionStorage.getItem(key) ?? (await readDraftPart(ownerOf(conversation), name))?.value;
}

export function writeDraft(conversation, name, value) {
  const key = `draft ${ownerOf(conversation)} ${name}`;
  parts.set(key, value);
  if (name === "text") keepForReload(key, value);
  const isEmpty = name === "text" ? !value : !Object.keys(value).length;
  return writeDraftPart(ownerOf(conversation), name, isEmpty ? undefined : value);
}

// Unlike the database, this is written before a reload can come.
function keepForReload(key, text) {
  try {
    sessionStorage.setItem(key, text);
  } catch {
    // It holds about 5 MB. A longer draft is left to the database.
    sessionStorage.removeItem(key);
  }
}
