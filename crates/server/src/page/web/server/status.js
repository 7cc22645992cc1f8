// Whether the server answers, and the models that it has.

import { signal } from "../lib/signal.js";
import { call } from "./api.js";

const EVERY_MS = 2500;
const PATIENCE_MS = 5000;

// `state` is unknown, up, or the code of the last fault.
export const server = { state: "unknown", fault: null, models: [], can_pull: false };
export const serverChanged = signal();
let asked = 0;
let answered = 0;

export const chatModels = () => server.models.filter((model) => model.task === "generate");

export async function refresh() {
  const turn = ++asked;
  const news = await call("page/status", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then(async (response) => ({ state: "up", fault: null, ...(await response.json()) }))
    .catch((fault) => ({ state: fault.code ?? "down", fault }));
  if (turn < answered) return;
  answered = turn;
  const before = JSON.stringify(server);
  if (JSON.stringify(Object.assign(server, news)) !== before) serverChanged.emit();
}

export async function watchServer() {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  await refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
    if (!document.hidden && server.state !== "locked") await refresh();
  }
}
