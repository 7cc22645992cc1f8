// The form that asks for the server's key.

import { byId } from "../lib/dom.js";
import { setKey } from "../server/api.js";
import { refresh, server } from "../server/status.js";

export function startUnlock() {
  byId("unlock").onsubmit = async (event) => {
    event.preventDefault();
    byId("key-fault").textContent = "";
    setKey(byId("key").value.trim());
    await refresh();
    if (server.state !== "locked") return byId("unlock").reset();
    setKey(null);
    byId("key-fault").textContent = "That is not the server's key.";
    byId("key").select();
  };
}
