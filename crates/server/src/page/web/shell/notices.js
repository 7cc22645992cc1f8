// Short messages that float over the view.

import { byId, element } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";

const SHOWN_MS = 6000;
const MAX_SHOWN = 4;

// A fault, and a notice that can be undone, stay until they are closed.
export function notify(text, { isFault = false, undo } = {}) {
  const close = () => {
    const hadFocus = notice.contains(document.activeElement);
    notice.remove();
    if (hadFocus) document.querySelector("main > :not([hidden]) :is(#message, #library-summary)")?.focus();
  };
  const undoButton = undo && element("button", { onclick: () => (close(), undo()) }, "Undo");
  const notice = element("div", { className: isFault ? "notice fault" : "notice" },
    element("span", {}, text), undoButton, iconButton("close", "Dismiss", close));
  byId("notices").append(notice);
  if (byId("notices").children.length > MAX_SHOWN) byId("notices").firstChild.remove();
  if (!isFault && !undo) setTimeout(close, SHOWN_MS);
  undoButton?.focus();
}
