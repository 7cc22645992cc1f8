// The library view: what is on disk and in memory.

import { preferModel } from "../chat/model-choice.js";
import { byId, element, replaceKeepingFocus } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";
import { counted, joined, number, size } from "../lib/words.js";
import { call } from "../server/api.js";
import { explain } from "../server/faults.js";
import { chatModels, refresh, server, serverChanged } from "../server/status.js";
import { setTitle } from "../shell/header.js";
import { notify } from "../shell/notices.js";
import { go, route } from "../shell/route.js";
import { pull } from "./pull.js";

const TASKS = { generate: "Chat", embed: "Embeddings", rerank: "Reranking" };
const ABILITIES = { sees: "Images", thinks: "Reasoning", calls_tools: "Tools", infills: "Fill in the middle" };

// By a model's id, what is being done to it.
const busy = new Map();

function chatWith(id) {
  preferModel(id);
  go("#/new");
}

async function act(id, activity, path, options) {
  if (busy.has(id)) return;
  busy.set(id, activity);
  draw();
  await call(path, options).catch((fault) => notify(explain(fault), { isFault: true }));
  await refresh();
  busy.delete(id);
  draw();
}

function confirmRemoval({ id, bytes }) {
  const dialog = byId("confirm");
  byId("confirm-text").textContent = `${id} will be deleted from the server's disk, where it takes ${size(bytes)}. You can pull it again.`;
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue && act(id, "Removing…", "api/delete", { method: "DELETE", body: { model: id } });
  dialog.showModal();
}

function cardOf(model) {
  const { id, task, parameters, loaded } = model;
  const scale = parameters >= 1e9 ? `${(parameters / 1e9).toFixed(1)}B` : `${number(Math.round(parameters / 1e5) / 10)}M`;
  const facts = joined(`${size(model.bytes)} on disk`, `${scale} parameters`, model.preset, model.family, `context ${number(model.context)}`);
  const state = busy.get(id) ?? (loaded && `Loaded${loaded.gpu_bytes ? " on the GPU" : ""}, up to ${size(loaded.bytes)}`);
  const abilities = [TASKS[task], ...Object.keys(ABILITIES).filter((name) => model[name]).map((name) => ABILITIES[name])];
  const tags = element("p", { className: "tags" },
    state && element("span", { className: "loaded" }, state), ...abilities.map((name) => element("span", {}, name)));
  const button = (label, key, onclick) => element("button", { onclick, ariaLabel: `${label}: ${id}`, dataset: { key: `${key} ${id}` } }, label);
  const unload = () => act(id, "Unloading…", "api/generate", { body: { model: id, keep_alive: 0 } });
  const load = () => act(id, "Loading…", "api/generate", { body: { model: id } });
  const choices = element("div", { className: "choices" },
    task === "generate" && button("Chat", "chat", () => chatWith(id)),
    loaded ? button("Unload", "memory", unload) : button("Load", "memory", load),
    model.removable && iconButton("trash", `Remove: ${id}`, () => confirmRemoval(model), `remove ${id}`));
  return element("li", {}, element("div", {}, element("h3", {}, id), element("p", { className: "facts" }, facts), tags), choices);
}

function draw() {
  const { models, can_pull: canPull, state } = server;
  const hadFocus = byId("models").contains(document.activeElement);
  byId("first-model").hidden = !canPull || chatModels().length > 0;
  byId("pull").hidden = !canPull;
  byId("fixed").hidden = canPull || state !== "up";
  const bytes = models.reduce((sum, model) => sum + model.bytes, 0);
  byId("library-summary").textContent = models.length ? joined(counted(models.length, "model"), `${size(bytes)} on disk`) : "";
  replaceKeepingFocus(byId("models"), models.map(cardOf));
  if (hadFocus && !byId("models").contains(document.activeElement)) focusLibrary();
}

function focusLibrary() {
  if (!byId("first-model").hidden) byId("suggestions").firstElementChild.focus();
  else if (!byId("pull").hidden && !matchMedia("(pointer: coarse)").matches) byId("pull-name").focus();
  else byId("library-summary").focus();
}

// The first chat model leads straight to a chat.
async function pullAndShow(name) {
  const isFirst = !chatModels().length;
  if (!(await pull(name))) return;
  await refresh();
  if (isFirst && chatModels().length && route().view === "library") chatWith(chatModels()[0].id);
  else notify(`${name} is ready.`);
}

export function openLibrary() {
  setTitle("Models");
  draw();
  focusLibrary();
  refresh();
}

export function startLibrary() {
  serverChanged.listen(draw);
  for (const suggestion of byId("suggestions").children) suggestion.onclick = () => pullAndShow(suggestion.dataset.model);
  byId("pull").onsubmit = (event) => {
    event.preventDefault();
    const name = byId("pull-name").value.trim();
    if (name) pullAndShow(name);
    byId("pull-name").select();
  };
}
