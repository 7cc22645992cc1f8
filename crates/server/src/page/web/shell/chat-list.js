// The list of conversations: search, rename, export and delete.

import { change, conversationChanged, conversationDeleted, conversations, remove, search } from "../data/conversations.js";
import { byId, element, focusKey, replaceKeepingFocus } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";
import { setDrawer } from "./drawer.js";
import { notify } from "./notices.js";
import { chatAddress, go, route, routeChanged } from "./route.js";
import { download } from "./transfer.js";

const DAY_MS = 86_400_000;
const SEARCH_DELAY_MS = 120;

const list = byId("chats");
// What the search found, or null when there is none.
let found = null;
let isRenaming = false;

function ageOf({ record }) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - record.updated) / DAY_MS);
  if (days <= 1) return days < 1 ? "Today" : "Yesterday";
  return days <= 7 ? "This past week" : "Earlier";
}

function rename(conversation, item) {
  const field = element("input", { value: conversation.record.title, ariaLabel: "Title", maxLength: 200 });
  const end = (title) => {
    if (!isRenaming) return;
    isRenaming = false;
    if (title?.trim()) change(conversation, { title: title.trim() });
    else draw();
  };
  field.onblur = () => end(field.value);
  field.onkeydown = (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    end(event.key === "Enter" ? field.value : null);
    focusKey(list, `open ${conversation.id}`);
  };
  isRenaming = true;
  item.replaceChildren(field);
  field.focus();
  field.select();
}

async function removeWithUndo(conversation) {
  const restore = await remove(conversation);
  setDrawer(false);
  const undo = () => {
    restore();
    go(chatAddress(conversation.id));
  };
  notify(`Deleted “${conversation.record.title}”.`, { undo });
}

function itemOf(conversation, isCurrent) {
  const { id, title } = conversation.record;
  const link = element("a", { href: chatAddress(id), title, ariaCurrent: isCurrent ? "page" : null, dataset: { key: `open ${id}` } },
    element("span", {}, title || "Untitled"), found?.get(id) && element("small", {}, found.get(id)));
  const item = element("li", {}, link);
  // Their buttons are made when they are first needed, since a list may have thousands.
  const addButtons = () => item.children.length === 1 && item.firstChild === link && item.append(element("span", { className: "actions" },
    iconButton("edit", "Rename", () => rename(conversation, item), `rename ${id}`),
    iconButton("download", "Export", () => download([conversation], title), `export ${id}`),
    iconButton("trash", "Delete", () => removeWithUndo(conversation), `delete ${id}`)));
  link.onfocus = item.onpointerenter = addButtons;
  if (isCurrent) addButtons();
  return item;
}

function draw() {
  const { view, id } = route();
  byId("new-chat").ariaCurrent = view === "chat" && !id ? "page" : null;
  byId("to-library").ariaCurrent = view === "library" ? "page" : null;
  byId("export").disabled = !conversations.size;
  if (isRenaming) return;
  const shown = [...conversations.values()].filter((conversation) => !found || found.has(conversation.id));
  shown.sort((a, b) => b.record.updated - a.record.updated);
  const groups = [...Map.groupBy(shown, ageOf)].flatMap(([age, members]) => [
    element("h2", {}, age),
    element("ul", {}, ...members.map((conversation) => itemOf(conversation, conversation.id === id))),
  ]);
  const none = element("p", { className: "hint" }, found ? "No chat has those words." : "Your chats are kept in this browser.");
  replaceKeepingFocus(list, groups.length ? groups : [none]);
}

async function runSearch() {
  const query = byId("search").value.trim();
  const result = query ? await search(query) : null;
  if (query !== byId("search").value.trim()) return;
  found = result;
  draw();
}

export function startChatList() {
  let timer;
  byId("search").oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(runSearch, SEARCH_DELAY_MS);
  };
  byId("search").onkeydown = async ({ key, isComposing }) => {
    if (key !== "Enter" || isComposing) return;
    await runSearch();
    list.querySelector("a")?.click();
  };
  list.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const links = [...list.querySelectorAll("a")];
    if (!step || !links.includes(event.target)) return;
    event.preventDefault();
    links[links.indexOf(event.target) + step]?.focus();
  };
  conversationChanged.listen((_, fields) => ("title" in fields || "updated" in fields) && runSearch());
  conversationDeleted.listen(draw);
  routeChanged.listen(draw);
}
