// The chat view: it opens a conversation, and keeps its parts up to date.

import { Conversation } from "../data/conversation.js";
import { conversationChanged, conversationDeleted, conversations } from "../data/conversations.js";
import { readDraft } from "../data/drafts.js";
import { newConversation } from "../data/records.js";
import { byId, element } from "../lib/dom.js";
import { chatModels, server, serverChanged } from "../server/status.js";
import { setTitle } from "../shell/header.js";
import { chatAddress, go, renameRoute } from "../shell/route.js";
import { configure, send } from "./actions.js";
import { answerEnded, answerGrew, answers } from "./answer.js";
import { endCaption } from "./captions.js";
import { openComposer, showBusy, startComposer } from "./composer.js";
import { goToEnd, startFollowing } from "./follow.js";
import { clearLog, drawAnswer, showLog } from "./log.js";
import { modelFor, preferModel } from "./model-choice.js";
import { markSettings, openSettings } from "./settings.js";

const view = byId("chat");
let current;
let frame = null;

function showModels() {
  const model = modelFor(current);
  const options = chatModels().map(({ id }) => new Option(id, id, false, id === model.id));
  byId("model").replaceChildren(...(model ? options : [new Option("No model", "")]));
  const noModel = server.state === "up" ? ["There is no chat model yet. ", element("a", { href: "#/library" }, "Get one")] : [];
  byId("welcome-model").replaceChildren(...(model ? [model.id] : noModel));
  byId("starters").hidden = !model;
}

function showConversation() {
  if (!view.hidden) setTitle(current.record.title || "New chat");
  byId("welcome").hidden = !current.isNew;
  markSettings(current);
  showBusy();
  return showLog(current);
}

// With no id, a new one.
export async function openChat(id) {
  if (id && !conversations.has(id)) return go("#/new", { replace: true });
  const conversation = conversations.get(id) ?? new Conversation(newConversation());
  current = conversation;
  clearLog();
  showModels();
  // On a phone, the keyboard would cover the conversation.
  if (!matchMedia("(pointer: coarse)").matches) byId("message").focus();
  const opened = openComposer(conversation);
  if (conversation.isNew) Object.assign(conversation.record, await readDraft(conversation, "settings"));
  await Promise.all([opened, conversation.load()]);
  if (current !== conversation) return;
  await showConversation();
  goToEnd();
}

function drawSoon() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    if (current) drawAnswer(current);
  });
}

export function startChat() {
  startComposer();
  startFollowing();
  conversationChanged.listen((conversation, fields) => {
    if (conversation !== current) return;
    if (fields.id && !view.hidden) renameRoute(chatAddress(conversation.id));
    if ("model" in fields) showModels();
    // An answer that is saved as it grows is already being drawn.
    if (Object.keys(fields).length || !answers.has(current.id)) showConversation();
  });
  conversationDeleted.listen((conversation) => conversation === current && !view.hidden && go("#/new", { replace: true }));
  serverChanged.listen(() => {
    if (!current) return;
    showModels();
    if (server.state === "up") showLog(current);
  });
  answerGrew.listen(drawSoon);
  // A silence must show too.
  setInterval(() => answers.size && drawSoon(), 500);
  answerEnded.listen(({ conversation, message }) => {
    if (conversation === current) byId("announcement").textContent = `${message.text.slice(0, 2000)} ${message.error || endCaption(message)}`;
  });
  byId("model").onchange = ({ target }) => {
    preferModel(target.value);
    configure(current, { model: target.value });
    showModels();
  };
  byId("open-settings").onclick = () => openSettings(current);
  for (const starter of byId("starters").children) {
    starter.onclick = () => {
      send(current, starter.textContent, []);
      byId("message").focus();
    };
  }
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !view.hidden && !byId("settings").open) answers.get(current.id)?.stop();
  });
}
