// The box in which a message is written, with its attachments.

import { readAttachment } from "../data/attachments.js";
import { readDraft, writeDraft } from "../data/drafts.js";
import { byId, fitHeight, isSubmitKey } from "../lib/dom.js";
import { notify } from "../shell/notices.js";
import { send } from "./actions.js";
import { answers } from "./answer.js";
import { attachmentItems } from "./attachment-list.js";
import { goToEnd } from "./follow.js";
import { editLastQuestion } from "./log.js";

// A second tap this soon was meant for the button that the first one replaced.
const DOUBLE_TAP_MS = 500;

const field = byId("message");
let conversation;
let attachments = [];
let lastTap = -Infinity;

function showDraft(text, attached) {
  attachments = attached;
  if (field.value !== text) field.value = text;
  fitHeight(field);
  byId("attachments").replaceChildren(...attachmentItems(attachments, setAttachments));
}

function setAttachments(attached) {
  showDraft(field.value, attached);
  writeDraft(conversation, "attachments", attached);
  field.focus();
}

export async function openComposer(next) {
  conversation = next;
  showDraft("", []);
  const [text = "", attached = []] = await Promise.all(["text", "attachments"].map((name) => readDraft(next, name)));
  // Keys that were pressed in the meantime count too.
  if (conversation === next) showDraft(text + field.value, attached);
}

export function showBusy() {
  const isBusy = answers.has(conversation.id);
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  if (hadFocus) byId(isBusy ? "stop" : "send").focus();
}

function submit() {
  const text = field.value;
  const attached = attachments;
  if (answers.has(conversation.id) || (!text.trim() && !attached.length)) return;
  writeDraft(conversation, "text", "");
  if (attached.length) writeDraft(conversation, "attachments", []);
  showDraft("", []);
  field.focus();
  send(conversation, text, attached);
  goToEnd();
}

async function attach(files) {
  for (const file of files) {
    try {
      const attachment = await readAttachment(file);
      setAttachments([...attachments, attachment]);
    } catch (fault) {
      notify(`${file.name} was not attached: ${fault.message}`, { isFault: true });
    }
  }
}

const onTap = (act) => (event) => {
  event.preventDefault();
  const isPointer = event.detail > 0;
  if (isPointer && event.timeStamp - lastTap < DOUBLE_TAP_MS) return;
  if (isPointer) lastTap = event.timeStamp;
  act();
};

export function startComposer() {
  byId("send").onclick = onTap(submit);
  byId("stop").onclick = onTap(() => answers.get(conversation.id)?.stop());
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = async ({ target }) => {
    await attach([...target.files]);
    target.value = "";
  };
  field.oninput = () => {
    fitHeight(field);
    writeDraft(conversation, "text", field.value);
  };
  field.onkeydown = (event) => {
    if (isSubmitKey(event)) submit();
    else if (event.key === "ArrowUp" && !field.value) editLastQuestion();
    else return;
    event.preventDefault();
  };
  field.onpaste = (event) => {
    // A word processor also offers a picture of the text that was copied.
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/rtf")) return;
    event.preventDefault();
    attach([...files]);
  };
  document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.ondrop = (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    if (!byId("chat").hidden) attach([...event.dataTransfer.files]);
  };
}
