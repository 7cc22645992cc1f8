// An answer, while it is written and afterwards.

import { copyButton } from "../lib/clipboard.js";
import { element, setText } from "../lib/dom.js";
import { iconButton } from "../lib/icons.js";
import { fetchTrees, treeOf, trees } from "../markdown/trees.js";
import { MarkdownView } from "../markdown/view.js";
import { retry } from "./actions.js";
import { answers } from "./answer.js";
import { endCaption, omissionCaption, progressCaption } from "./captions.js";
import { versionButtons } from "./versions.js";

export class AnswerView {
  #text = new MarkdownView();
  #reasoning = new MarkdownView();
  #details = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#reasoning.element);
  #model = element("p", { className: "model" });
  #omission = element("p", { className: "omission" });
  #fault = element("p", { className: "fault" });
  #progress = element("progress", { hidden: true, ariaLabel: "The prompt's progress" });
  #caption = element("span", { className: "caption" });
  #versions = element("span");
  #versionCount = 1;
  #wasReasoning = false;

  constructor(conversation, message) {
    Object.assign(this, { conversation, message });
    const actions = element("div", { className: "actions" },
      this.#versions,
      copyButton("Copy the answer", () => this.message.text),
      iconButton("retry", "Answer again", () => retry(conversation, this.message)),
      this.#caption);
    this.element = element("article", { className: "assistant", ariaLabel: "Answer" },
      this.#model, this.#omission, this.#details, this.#text.element, this.#fault, this.#progress, actions);
    this.#text.element.dir = "auto";
    // Most reasoning is never unfolded, so it is parsed only then.
    this.#details.ontoggle = async () => {
      if (this.#details.open) await fetchTrees([this.message], "reasoning");
      this.draw();
    };
  }

  update(versions) {
    if (versions.length !== this.#versionCount) {
      this.#versionCount = versions.length;
      this.#versions.replaceChildren(versionButtons(this.conversation, this.message, versions));
    }
    this.draw();
  }

  draw() {
    const { message } = this;
    const live = answers.get(this.conversation.id);
    const isLive = live?.message === message;
    // It unfolds when the reasoning begins and folds when the answer does. In between, it is the reader's.
    const isReasoning = isLive && Boolean(message.reasoning) && !message.text;
    if (isReasoning !== this.#wasReasoning) this.#details.open = isReasoning || !message.text;
    this.#wasReasoning = isReasoning;
    this.#details.hidden = !message.reasoning;
    if (this.#details.open) this.#reasoning.show(treeOf(message, "reasoning"));
    if (message.text || trees.text.has(message)) this.#text.show(treeOf(message, "text"));
    setText(this.#model, message.model);
    setText(this.#omission, omissionCaption(message));
    setText(this.#fault, message.error);
    setText(this.#caption, isLive ? progressCaption(live) : endCaption(message));
    this.#progress.hidden = !isLive || live.phase !== "reading";
    if (!this.#progress.hidden) this.#progress.value = live.readTokens / live.promptTokens;
    this.element.ariaBusy = String(isLive);
  }
}
