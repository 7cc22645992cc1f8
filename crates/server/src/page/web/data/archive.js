// Conversations as a file. The terminal's /save and /load use the same one.

import { Conversation } from "./conversation.js";
import { add, change, conversations } from "./conversations.js";
import { FORMAT, SAMPLING, VERSION, newConversation, newMessage } from "./records.js";

// A browser's strings end near this length.
const MAX_BYTES = 500e6;
const IMAGE_URL = /^data:image\/(png|jpeg|webp|gif);base64,/;

export async function exported(chosen) {
  const parts = [`{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [\n`];
  for (const [index, conversation] of chosen.entries()) {
    await conversation.load();
    parts.push(index ? ",\n" : "", JSON.stringify({ ...conversation.record, messages: conversation.ordered() }, null, 1));
  }
  return new Blob([...parts, "\n]}\n"], { type: "application/json" });
}

function expect(holds, what) {
  if (!holds) throw new Error(`it is damaged: ${what}.`);
}

const kindOf = (value) => Object.prototype.toString.call(value);

// Takes the fields that `defaults` has, each of which must be of its default's kind.
function shaped(given, defaults) {
  expect(kindOf(given) === kindOf({}), "an entry is not an object");
  return Object.fromEntries(Object.entries(defaults).map(([name, fallback]) => {
    const value = given[name] ?? fallback;
    expect(kindOf(value) === kindOf(fallback), `"${name}" has the wrong type`);
    return [name, value];
  }));
}

function readAttachment(given) {
  const { name, text, image } = shaped(given, { name: "", text: "", image: "" });
  expect(!image || IMAGE_URL.test(image), "an image is not inside the file");
  return image ? { name, image } : { name, text };
}

function readMessage(given, earlier) {
  expect(["user", "assistant"].includes(given?.role), "a message is neither the user's nor the assistant's");
  const message = shaped(given, newMessage(given.role));
  expect(message.id && !earlier.has(message.id), "a message has no id of its own");
  const parentRole = message.parent ? earlier.get(message.parent)?.role : "assistant";
  expect(parentRole && parentRole !== message.role, "a message does not follow its parent");
  if (message.role === "user") message.attachments = message.attachments.map(readAttachment);
  else expect(Object.values(message.figures).every(Number.isFinite), "a figure is not a number");
  return message;
}

function readConversation(given) {
  const { messages: listed, ...record } = shaped(given, { ...newConversation(), messages: [] });
  const isSetting = ([name, value]) => Object.hasOwn(SAMPLING, name) && Number.isFinite(value);
  expect(Object.entries(record.sampling).every(isSetting), "a sampling setting is unknown, or not a number");
  expect(record.id && listed.length, "a conversation has no id or no messages");
  const messages = new Map();
  for (const entry of listed) {
    const message = readMessage(entry, messages);
    messages.set(message.id, message);
  }
  if (!messages.has(record.leaf)) record.leaf = [...messages.keys()].at(-1);
  return { record, messages: [...messages.values()] };
}

async function read(file) {
  if (file.size > MAX_BYTES) throw new Error("it is larger than 500 MB.");
  const archive = await new Response(file).json().catch(() => null);
  if (archive?.format !== FORMAT) throw new Error("it is not a whole file from Export or /save.");
  if (archive.version > VERSION) throw new Error("a newer hf2q wrote it. Update this one.");
  return shaped(archive, { conversations: [] }).conversations.map(readConversation);
}

// Adds only what is missing, and nothing if the file has a fault. Gives how many conversations gained something.
export async function importFile(file) {
  let gained = 0;
  for (const { record, messages } of await read(file)) {
    const known = conversations.get(record.id);
    await known?.load();
    const missing = messages.filter((message) => !known?.messages.has(message.id));
    if (!missing.length) continue;
    gained++;
    await (known ? change(known, {}, missing) : add(new Conversation(record), missing));
  }
  return gained;
}
