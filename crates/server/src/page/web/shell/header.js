// The top of the page: the view's title, the server's state, and what is wrong with the server or the store.

import { allSaved } from "../data/conversations.js";
import { storeFailed } from "../data/database.js";
import { byId, setText } from "../lib/dom.js";
import { counted, joined, size } from "../lib/words.js";
import { explain } from "../server/faults.js";
import { server, serverChanged } from "../server/status.js";

const STORE_FAULTS = {
  QuotaExceededError: "The browser's storage is full, so new messages are not saved. Export your chats, then delete some to make room.",
  VersionError: "A newer hf2q stored these conversations, so this one cannot open them, and saves nothing. Reload, or update hf2q.",
};

export function setTitle(title) {
  setText(byId("title"), title);
  document.title = `${title} · hf2q`;
}

function showBanner(id, text) {
  setText(byId(id), text);
  byId(id).hidden = !text;
}

function showServer() {
  const loaded = server.models.filter((model) => model.loaded);
  const bytes = loaded.reduce((sum, model) => sum + model.loaded.bytes, 0);
  const memory = loaded.length ? joined(`${counted(loaded.length, "model")} loaded`, `up to ${size(bytes)}`) : "Nothing loaded";
  const isOut = !["up", "locked"].includes(server.state);
  setText(byId("health"), { up: memory, locked: "Locked" }[server.state] ?? "Offline");
  byId("health").dataset.state = isOut ? "out" : server.state;
  showBanner("outage", isOut ? explain(server.fault) : "");
}

export function startHeader() {
  serverChanged.listen(showServer);
  storeFailed.listen((fault) => {
    // When the disk is full, the requests that it cuts short fail as well.
    if (fault?.name === "AbortError" && !byId("store-fault").hidden) return;
    showBanner("store-fault", STORE_FAULTS[fault?.name] ?? "This browser does not let the page store anything, so chats end with this tab. Export those that you want to keep.");
  });
  allSaved.listen(() => showBanner("store-fault", ""));
}
