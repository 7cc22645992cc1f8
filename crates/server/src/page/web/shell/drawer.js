// On a narrow screen the sidebar is a drawer.

import { byId } from "../lib/dom.js";

const narrow = matchMedia("(max-width: 50rem)");

export function setDrawer(wanted) {
  const isOpen = wanted && narrow.matches;
  const hadFocus = byId("sidebar").contains(document.activeElement);
  document.body.classList.toggle("drawer", isOpen);
  byId("menu").ariaExpanded = String(isOpen);
  byId("main").inert = isOpen;
  if (isOpen) byId("new-chat").focus();
  else if (hadFocus && narrow.matches) byId("menu").focus();
}

export function startDrawer() {
  byId("menu").onclick = () => setDrawer(true);
  byId("scrim").onclick = () => setDrawer(false);
  narrow.onchange = () => setDrawer(false);
  byId("sidebar").onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    setDrawer(false);
  };
}
