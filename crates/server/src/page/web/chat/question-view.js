// A message of the user's, and its editor.

import { copyButton } from "../lib/clipboard.js";
import { element, fitHeight, focusKey, isSubmitKey, replaceKeepingFocus } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";
import { edit } from "./actions.js";
import { answers } from "./answer.js";
import { attachmentItems } from "./attachment-list.js";
import { versionButtons } from "./versions.js";

function editor(conversation, message, close) {
  let { attachments } = message;
  const list = element("ul", { className: "attachments" });
  const field = element("textarea", { value: message.text, rows: 1, ariaLabel: "Your message", oninput: () => fitHeight(field) });
  const showAttachments = () => list.replaceChildren(...attachmentItems(attachments, (others) => {
    attachments = others;
    showAttachments();
    field.focus();
  }));
  const choices = element("div", { className: "choices" },
    element("button", { type: "button", onclick: close }, "Cancel"),
    element("button", { className: "main" }, "Send"));
  const form = element("form", { className: "editor" }, list, element("div", { className: "growing" }, field), choices);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (answers.has(conversation.id) || (!field.value.trim() && !attachments.length)) return;
    close();
    edit(conversation, message, field.value, attachments);
  };
  form.onkeydown = (event) => {
    if (event.key === "Escape") {
      event.stopPropagation();
      close();
    } else if (event.target === field && isSubmitKey(event)) {
      event.preventDefault();
      form.requestSubmit();
    }
  };
  showAttachments();
  fitHeight(field);
  return form;
}

export class QuestionView {
  #actions = element("div", { className: "actions" });
  #versionCount = 0;

  constructor(conversation, message) {
    Object.assign(this, { conversation, message });
    const { attachments, text } = message;
    this.element = element("article", { className: "user", ariaLabel: "You" },
      attachments.length && element("ul", { className: "attachments" }, ...attachmentItems(attachments)),
      text && element("p", { className: "bubble", dir: "auto" }, text),
      this.#actions);
  }

  update(versions) {
    if (versions.length === this.#versionCount) return;
    this.#versionCount = versions.length;
    const { conversation, message } = this;
    const buttons = [
      versionButtons(conversation, message, versions),
      copyButton("Copy the message", () => message.text),
      iconButton("edit", "Edit the message", () => this.edit()),
    ];
    replaceKeepingFocus(this.#actions, buttons.filter(Boolean));
  }

  edit() {
    const shown = [...this.element.children];
    if (!shown.includes(this.#actions)) return this.element.querySelector("textarea").focus();
    this.element.replaceChildren(editor(this.conversation, this.message, () => {
      this.element.replaceChildren(...shown);
      focusKey(this.element, "edit");
    }));
    const field = this.element.querySelector("textarea");
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }
}
