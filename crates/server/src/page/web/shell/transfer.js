// The buttons that export and import.

import { exported, importFile } from "../data/archive.js";
import { conversations } from "../data/conversations.js";
import { byId, element } from "../lib/dom.js";
import { counted } from "../lib/words.js";
import { setDrawer } from "./drawer.js";
import { notify } from "./notices.js";

export async function download(chosen, name) {
  const href = URL.createObjectURL(await exported(chosen));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function startTransfer() {
  byId("export").onclick = () => download([...conversations.values()], `hf2q-chats-${new Date().toISOString().slice(0, 10)}`);
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = async ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    setDrawer(false);
    try {
      const gained = await importFile(file);
      notify(gained ? `Imported ${counted(gained, "chat")}.` : `Everything in ${file.name} is already here.`);
    } catch (fault) {
      notify(`${file.name} was not imported: ${fault.message}`, { isFault: true });
    }
    target.value = "";
  };
}
