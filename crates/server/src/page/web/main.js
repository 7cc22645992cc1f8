// Starts the parts, and shows the view that the address names.

import { openChat, startChat } from "./chat/view.js";
import { hasUnsaved, loadList } from "./data/conversations.js";
import { byId } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { pulling } from "./library/pull.js";
import { openLibrary, startLibrary } from "./library/view.js";
import { chatModels, server, serverChanged, watchServer } from "./server/status.js";
import { startChatList } from "./shell/chat-list.js";
import { setDrawer, startDrawer } from "./shell/drawer.js";
import { setTitle, startHeader } from "./shell/header.js";
import { go, route, routeChanged, startRouting } from "./shell/route.js";
import { startTransfer } from "./shell/transfer.js";
import { startUnlock } from "./shell/unlock.js";

function showView() {
  const { view, id } = server.state === "locked" ? { view: "unlock" } : route();
  for (const name of ["chat", "library", "unlock"]) byId(name).hidden = name !== view;
  setDrawer(false);
  if (view === "chat") openChat(id);
  else if (view === "library") openLibrary();
  else {
    setTitle("Unlock");
    byId("key").focus();
  }
}

function followServer() {
  const needsFirstModel = server.state === "up" && !chatModels().length && !location.hash;
  if (needsFirstModel) go("#/library", { replace: true });
  else if (byId("unlock").hidden === (server.state === "locked")) showView();
}

function obeyShortcut(event) {
  if (!(event.ctrlKey || event.metaKey) || document.querySelector("dialog[open]")) return;
  const key = event.key.toLowerCase();
  if (key === "k" && !event.shiftKey) {
    setDrawer(true);
    byId("search").focus();
  } else if (key === "o" && event.shiftKey) go("#/new");
  else return;
  event.preventDefault();
}

// The second click of a double click would land on whatever the first one put there.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const holder of document.querySelectorAll("[data-icon]")) holder.prepend(icon(holder.dataset.icon));
for (const start of [startHeader, startDrawer, startChatList, startTransfer, startUnlock, startChat, startLibrary, startRouting]) start();
addEventListener("keydown", obeyShortcut);
addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("beforeunload", (event) => (pulling.size || (hasUnsaved() && !byId("store-fault").hidden)) && event.preventDefault());
await loadList();
routeChanged.listen((isNewView) => isNewView && showView());
serverChanged.listen(followServer);
routeChanged.emit(true);
watchServer();
