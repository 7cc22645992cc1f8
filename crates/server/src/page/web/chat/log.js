// The messages in view.

import { byId, focusKey } from "../lib/dom.js";
import { fetchTrees } from "../markdown/trees.js";
import { AnswerView } from "./answer-view.js";
import { answers } from "./answer.js";
import { QuestionView } from "./question-view.js";

// How long the first look at a message waits for its tree.
const PATIENCE_MS = 700;

const list = byId("messages");
let views = [];
let turn = 0;

export function clearLog() {
  turn++;
  views = [];
  list.replaceChildren();
}

function draw(conversation) {
  const path = conversation.path();
  const children = conversation.children();
  const focused = views.findIndex((view) => view.element.contains(document.activeElement));
  const { key } = document.activeElement.dataset;
  let kept = 0;
  while (kept < path.length && views[kept]?.message.id === path[kept].id) kept++;
  for (const view of views.splice(kept)) view.element.remove();
  for (const message of path.slice(kept)) views.push(new (message.role === "user" ? QuestionView : AnswerView)(conversation, message));
  for (const [index, view] of views.entries()) {
    // Another tab may have sent a newer copy.
    view.message = path[index];
    view.update(children.get(view.message.parent));
  }
  list.append(...views.slice(kept).map((view) => view.element));
  if (focused < kept) return;
  focusKey(views[focused]?.element ?? list, key);
  if (!list.contains(document.activeElement)) byId("message").focus();
}

export async function showLog(conversation) {
  const mine = ++turn;
  const parsed = fetchTrees(conversation.path(), "text").then(() => true);
  const isInTime = await Promise.race([parsed, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS))]);
  if (mine === turn) draw(conversation);
  if (!isInTime && (await parsed) && mine === turn) draw(conversation);
}

export function drawAnswer(conversation) {
  const message = answers.get(conversation.id)?.message;
  views.findLast((view) => view.message === message)?.draw();
}

export function editLastQuestion() {
  views.findLast((view) => view instanceof QuestionView)?.edit();
}
