// Keeps the end of the conversation in view, until the reader scrolls up by any amount.

import { byId } from "../lib/dom.js";

const log = byId("log");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight;

function setFollowing(follows) {
  isFollowing = follows;
  log.classList.toggle("following", follows);
  byId("to-end").hidden = follows;
}

// Content that shrinks moves the view up too, but leaves it at the end.
function noticeScroll() {
  if (log.scrollTop < lastTop && distanceToEnd() > 1) setFollowing(false);
  else if (log.scrollTop > lastTop && distanceToEnd() < 24) setFollowing(true);
  lastTop = log.scrollTop;
}

export function goToEnd() {
  setFollowing(true);
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

// What the reader unfolds or edits must stay where it is.
export function holdStill() {
  if (log.scrollHeight > log.clientHeight) setFollowing(false);
}

export function startFollowing() {
  log.onscroll = noticeScroll;
  // A smooth scroll begins with less than a pixel, which the next line of text would undo.
  log.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && holdStill(), { passive: true });
  log.onkeydown = ({ key, target }) => void (target === log && ["ArrowUp", "PageUp", "Home"].includes(key) && holdStill());
  log.onclick = ({ target }) => void (target.closest("details:not([open]) > summary") && holdStill());
  byId("to-end").onclick = () => {
    goToEnd();
    log.focus();
  };
  const resizes = new ResizeObserver(() => {
    noticeScroll();
    if (isFollowing || log.scrollHeight <= log.clientHeight) goToEnd();
  });
  resizes.observe(log);
  resizes.observe(byId("messages"));
}
