// Pulls a model, and shows how far it is.

import { byId, element, setText } from "../lib/dom.js";
import { joined } from "../lib/words.js";
import { ServerFault, call, lines } from "../server/api.js";
import { explain } from "../server/faults.js";

// The names that are being pulled.
export const pulling = new Set();

// Gives whether the model is now in the library.
export async function pull(name) {
  if (pulling.has(name)) return false;
  const control = new AbortController();
  const caption = element("p", { className: "facts" }, "Looking it up…");
  const bar = element("progress", { ariaLabel: `The pull of ${name}` });
  const button = element("button", {}, "Cancel");
  const card = element("li", { dataset: { name } },
    element("div", {}, element("h3", {}, name), caption, bar), element("div", { className: "choices" }, button));
  const close = () => {
    if (card.contains(document.activeElement)) byId("pull-name").focus();
    card.remove();
  };
  button.onclick = () => {
    control.abort();
    close();
  };
  [...byId("pulls").children].find((failed) => failed.dataset.name === name)?.remove();
  byId("pulls").append(card);
  pulling.add(name);
  try {
    for await (const { status, completed, total, error } of lines(await call("api/pull", { body: { model: name }, signal: control.signal }))) {
      if (error) throw new ServerFault("other", error);
      if (status === "success") break;
      if (!total) continue;
      bar.value = completed / total;
      const activity = status.replace(/^pulling/, "Downloading").replace(/^converting/, "Converting");
      setText(caption, joined(activity, `${Math.floor(100 * bar.value)}%`));
    }
    close();
    return true;
  } catch (fault) {
    bar.remove();
    Object.assign(caption, { className: "fault", role: "alert", textContent: explain(fault) });
    button.textContent = "Dismiss";
    return false;
  } finally {
    pulling.delete(name);
  }
}
