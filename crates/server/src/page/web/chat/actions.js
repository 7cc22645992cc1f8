// What people do to a conversation.

import { add, change } from "../data/conversations.js";
import { writeDraft } from "../data/drafts.js";
import { newMessage } from "../data/records.js";
import { Answer, answers } from "./answer.js";
import { modelFor } from "./model-choice.js";

const TITLE_CHARACTERS = 60;

function titleOf({ text, attachments }) {
  const words = [...(text.trim() || attachments[0].name).slice(0, 500).replace(/\s+/g, " ")];
  return words.slice(0, TITLE_CHARACTERS).join("") + (words.length > TITLE_CHARACTERS ? "…" : "");
}

// `question` may be new, or already in the conversation.
function answer(conversation, question) {
  if (answers.has(conversation.id)) return;
  const message = { ...newMessage("assistant"), parent: question.id };
  const fields = { leaf: message.id, updated: Date.now(), model: modelFor(conversation)?.id ?? conversation.record.model };
  const writing = new Answer(conversation, message);
  if (conversation.isNew) {
    writeDraft(conversation, "settings", {});
    Object.assign(conversation.record, fields, { title: titleOf(question), created: Date.now() });
    add(conversation, [question, message]);
  } else {
    change(conversation, fields, [question, message]);
  }
  writing.write();
}

export function send(conversation, text, attachments) {
  answer(conversation, { ...newMessage("user"), parent: conversation.path().at(-1)?.id ?? "", text, attachments });
}

export function edit(conversation, original, text, attachments) {
  answer(conversation, { ...newMessage("user"), parent: original.parent, text, attachments });
}

export function retry(conversation, message) {
  answer(conversation, conversation.messages.get(message.parent));
}

export function showVersion(conversation, message) {
  change(conversation, { leaf: message.id });
}

// `fields` are among its model, system prompt, sampling and thinking.
export function configure(conversation, fields) {
  if (!conversation.isNew) return change(conversation, fields);
  const { system, sampling, thinking } = Object.assign(conversation.record, fields);
  writeDraft(conversation, "settings", { system, sampling, thinking });
}
