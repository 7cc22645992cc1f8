// The address names the view, so that a reload and the Back button work.

import { signal } from "../lib/signal.js";

// It gives whether the view must be opened, or only has a new address.
export const routeChanged = signal();

export const chatAddress = (id) => `#/chat/${new URLSearchParams({ id }).toString().slice("id=".length)}`;

export function route() {
  const [, view, id = ""] = location.hash.split("/");
  return view === "library" ? { view } : { view: "chat", id: new URLSearchParams(`id=${id}`).get("id") };
}

export function go(address, { replace = false } = {}) {
  history[replace || address === location.hash ? "replaceState" : "pushState"](null, "", address);
  routeChanged.emit(true);
}

export function renameRoute(address) {
  history.replaceState(null, "", address);
  routeChanged.emit(false);
}

export function startRouting() {
  addEventListener("popstate", () => routeChanged.emit(true));
  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#/"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.defaultPrevented) return;
    event.preventDefault();
    go(link.hash);
  });
}
