// The Markdown trees of messages. The server parses, and sends nodes in reading order, each with its depth.

import { call } from "../server/api.js";

const BATCH_CHARACTERS = 100_000;

// By the part of a message: its text, or its reasoning.
export const trees = { text: new WeakMap(), reasoning: new WeakMap() };

// Without the server, a message is shown as it was written.
export function treeOf(message, part) {
  return trees[part].get(message) ?? [{ depth: 0, kind: "paragraph" }, { depth: 1, kind: "text", value: message[part] }];
}

export async function fetchTrees(messages, part) {
  const batches = [];
  let room = 0;
  for (const message of messages) {
    if (message.role !== "assistant" || !message[part] || trees[part].has(message)) continue;
    if (message[part].length > room) {
      batches.push([]);
      room = BATCH_CHARACTERS;
    }
    room -= message[part].length;
    batches.at(-1).push(message);
  }
  await Promise.allSettled(batches.map(async (batch) => {
    const body = { texts: batch.map((message) => message[part].toWellFormed()) };
    const parsed = await (await call("page/markdown", { body })).json();
    for (const [index, message] of batch.entries()) trees[part].set(message, parsed[index]);
  }));
}
