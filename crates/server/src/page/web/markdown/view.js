// Shows a Markdown tree. Nodes that have not changed keep their elements, and with them the selection and the focus.

import { copyButton } from "../lib/clipboard.js";
import { element } from "../lib/dom.js";
import { highlight } from "./highlight.js";

const TAGS = { paragraph: "p", quote: "blockquote", item: "li", row: "tr", rule: "hr", break: "br", emphasis: "em", strong: "strong", strikethrough: "del" };

// The browser skips a group that is out of view, so that a frame costs the same however long the answer is.
const GROUP_BLOCKS = 100;

function codeBlock(language) {
  const inner = element("code");
  const copy = copyButton("Copy the code", () => inner.textContent.replace(/\n$/, ""));
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return { outer: element("figure", {}, caption, element("pre", { tabIndex: 0 }, inner)), inner, language };
}

// A comment or a string may go on from the line before.
function codeLine(text, block, before) {
  const { parts, unclosed } = highlight(text, block.language, before.unclosed);
  return { outer: element("span", { className: "line" }, ...parts, "\n"), unclosed };
}

function table() {
  const inner = element("table");
  return { outer: element("div", { className: "table", tabIndex: 0 }, inner), inner };
}

function simple({ kind, value }) {
  switch (kind) {
    case "text": return document.createTextNode(value);
    case "code": return element("code", {}, value);
    case "heading": return element(`h${Math.min(6, value + 1)}`);
    case "list": return value === null ? element("ul") : element("ol", { start: value });
    case "checkbox": return element("input", { type: "checkbox", checked: value, disabled: true });
    case "head_cell": return element("th", { className: value });
    case "cell": return element("td", { className: value });
    case "link": return element("a", { href: value, title: value, target: "_blank", rel: "noopener noreferrer" });
    default: return element(TAGS[kind]);
  }
}

function make(node, parent, before) {
  if (node.kind === "code_block") return codeBlock(node.value);
  if (node.kind === "code_line") return codeLine(node.value, parent, before);
  if (node.kind === "table") return table();
  return { outer: simple(node) };
}

export class MarkdownView {
  element = element("div", { className: "markdown" });
  #root = { node: { depth: -1 } };
  #shown = [];
  // The element that takes the next block: the root for the first ones, and then the last group.
  #group = this.element;

  show(nodes) {
    let kept = 0;
    while (kept < nodes.length && this.#shown[kept]?.node === nodes[kept]) kept++;
    for (const { outer } of this.#shown.splice(kept)) outer.remove();
    while (this.#group !== this.element && !this.#group.hasChildNodes()) {
      this.#group.remove();
      this.#group = this.element.lastChild?.className === "blocks" ? this.element.lastChild : this.element;
    }
    for (const node of nodes.slice(kept)) {
      const before = this.#shown.at(-1) ?? this.#root;
      let parent = before;
      while (parent.node.depth >= node.depth) parent = parent.parent;
      const made = Object.assign(make(node, parent, before), { node, parent });
      (parent === this.#root ? this.#groupWithRoom() : (parent.inner ?? parent.outer)).append(made.outer);
      this.#shown.push(made);
    }
  }

  #groupWithRoom() {
    if (this.#group.childNodes.length >= GROUP_BLOCKS) {
      this.#group = this.element.appendChild(element("div", { className: "blocks" }));
    }
    return this.#group;
  }
}
