// The stored format: the records in the browser's database, which are also those of an exported file.

export const FORMAT = "hf2q-conversations";
export const VERSION = 1;

// A request's fields. Each has its label, and what an input allows.
export const SAMPLING = {
  temperature: { label: "Temperature", min: 0, max: 100, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  top_k: { label: "Top-k", min: 0, max: 1e6, step: 1 },
  min_p: { label: "Min-p", min: 0, max: 1, step: "any" },
  repetition_penalty: { label: "Repetition penalty", min: 0.01, max: 100, step: "any" },
  presence_penalty: { label: "Presence penalty", min: -2, max: 2, step: "any" },
  frequency_penalty: { label: "Frequency penalty", min: -2, max: 2, step: "any" },
  max_tokens: { label: "Max tokens", min: 1, max: 1e9, step: 1 },
  seed: { label: "Seed", min: 0, max: Number.MAX_SAFE_INTEGER, step: 1 },
};

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  const now = Date.now();
  // `leaf` is the message that was last in view. Times are in milliseconds since 1970.
  return { id: newId(), title: "", created: now, updated: now, model: "", system: "", sampling: {}, thinking: true, leaf: "" };
}

// Messages form a tree: an edit, a retry or another tab adds a message with the same parent.
export function newMessage(role) {
  const common = { id: newId(), parent: "", role, created: Date.now(), text: "" };
  // An attachment has a `name`, and a `text` or an `image`, which is a data URL.
  if (role === "user") return { ...common, attachments: [] };
  // `ending` is whole, limit, context, stopped, failed, or unfinished. `dropped` messages and `unseen` images were
  // left out of the prompt.
  return { ...common, reasoning: "", model: "", ending: "unfinished", error: "", dropped: 0, unseen: 0, figures: {} };
}
