// The buttons that move among the edits of a message, or the retries of an answer.

import { element } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";
import { showVersion } from "./actions.js";

export function versionButtons(conversation, message, versions) {
  if (versions.length < 2) return null;
  const index = versions.indexOf(message);
  const step = (name, label, by) => iconButton(name, label, () => showVersion(conversation, versions.at((index + by) % versions.length)));
  const place = element("span", {}, `${index + 1} / ${versions.length}`);
  return element("span", { className: "versions" }, step("left", "Previous version", -1), place, step("right", "Next version", 1));
}
