// One conversation: its record, its tree of messages, and what of them is not yet stored.

import { readMessages, writeChanges } from "./database.js";

export class Conversation {
  messages = new Map();
  #loading;
  #unsavedFields = {};
  #unsavedMessages = new Set();

  constructor(record) {
    this.record = record;
  }

  get id() {
    return this.record.id;
  }

  // No message has been sent.
  get isNew() {
    return !this.record.leaf;
  }

  get isSaved() {
    return !this.#unsavedMessages.size && !Object.keys(this.#unsavedFields).length;
  }

  async load() {
    this.#loading ??= readMessages(this.id).then((stored = []) => {
      for (const message of stored) if (!this.messages.has(message.id)) this.messages.set(message.id, message);
    });
    await this.#loading;
  }

  // By their parent's id, the oldest first.
  children() {
    const oldestFirst = [...this.messages.values()].sort((a, b) => a.created - b.created);
    return Map.groupBy(oldestFirst, (message) => message.parent);
  }

  // From the first message to this one.
  upTo(id) {
    const path = [];
    for (let message = this.messages.get(id); message; message = this.messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  // The messages in view: those up to the leaf, and then the newest that follow it.
  path() {
    const path = this.upTo(this.record.leaf);
    const children = this.children();
    for (let next; (next = children.get(path.at(-1)?.id ?? "")); ) path.push(next.at(-1));
    return path;
  }

  // Every message, each after its parent.
  ordered() {
    const children = this.children();
    const ordered = [...(children.get("") ?? [])];
    for (const message of ordered) ordered.push(...(children.get(message.id) ?? []));
    return ordered;
  }

  change(fields, messages = []) {
    Object.assign(this.record, fields);
    Object.assign(this.#unsavedFields, fields);
    for (const message of messages) {
      this.messages.set(message.id, message);
      this.#unsavedMessages.add(message);
    }
  }

  // Gives what it stored. What it could not store waits for the next call.
  async save() {
    if (this.isSaved) return null;
    const fields = this.#unsavedFields;
    const messages = [...this.#unsavedMessages];
    // They stay unsaved until the write has ended, so that a write which follows a failed one still has them all.
    this.#unsavedFields = { ...fields };
    const copies = messages.map((message) => ({ ...message }));
    if (!(await writeChanges(this.id, fields, copies))) return null;
    for (const [name, value] of Object.entries(fields)) {
      if (this.#unsavedFields[name] === value) delete this.#unsavedFields[name];
    }
    for (const [index, message] of messages.entries()) {
      if (Object.keys(message).every((name) => message[name] === copies[index][name])) this.#unsavedMessages.delete(message);
    }
    return { fields, messages: copies };
  }
}
