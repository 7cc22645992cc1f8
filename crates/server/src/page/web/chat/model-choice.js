// Which of the server's models a conversation uses.

import { chatModels } from "../server/status.js";

// Its own if the server still has it, and otherwise the one that was last chosen, one in memory, or the first.
export function modelFor(conversation) {
  const models = chatModels();
  const named = (id) => models.find((model) => model.id === id);
  return named(conversation.record.model) ?? named(localStorage.getItem("model")) ?? models.find((model) => model.loaded) ?? models[0];
}

export function preferModel(id) {
  localStorage.setItem("model", id);
}
