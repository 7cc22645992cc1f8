"use strict";
// Turns Markdown into elements. Text only ever becomes text nodes, and no image is fetched.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const SPAN = /(`+)(.+?)\1|\*\*(\S.*?)\*\*|(?<![\w*])\*(\S[^*\n]*?)\*(?!\w)|\[([^\]\n]{1,300})\]\((https?:\/\/[^\s)]+)\)/g;
const FENCE = /^(\s*)(```+|~~~+)\s*([^\s`]*)[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+(.*)/;
const TABLE_RULE = /^\s*\|[\s:|-]+\|\s*$/;

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, , code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(end, match.index));
    end = match.index + whole.length;
    if (code) nodes.push(element("code", {}, code));
    else if (strong) nodes.push(element("strong", {}, ...spans(strong)));
    else if (emphasis) nodes.push(element("em", {}, emphasis));
    else nodes.push(element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label));
  }
  return [...nodes, text.slice(end)];
}

function codeBlock(language, text) {
  const code = element("code", {}, text);
  const copy = element("button", { type: "button" }, "Copy");
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page that came over plain HTTP from another machine has no clipboard.
      getSelection().selectAllChildren(code);
    }
  };
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function table([head, , ...rows]) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|");
  const row = (tag, line) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...spans(cell.trim()))));
  return element("table", {}, row("th", head), ...rows.map((line) => row("td", line)));
}

function list(lines) {
  const [, indent, number] = lines[0].match(ITEM);
  const made = number ? element("ol", { start: number }) : element("ul", {});
  for (let at = 0; at < lines.length; ) {
    const item = element("li", {}, ...spans(lines[at].match(ITEM)[3]));
    const first = ++at;
    while (at < lines.length && lines[at].match(ITEM)[1].length > indent.length) at++;
    if (at > first) item.append(list(lines.slice(first, at)));
    made.append(item);
  }
  return made;
}

// An unfinished block is shown as far as it goes, so this suits a reply that is still streaming.
function markdown(text) {
  const lines = text.split("\n");
  const blocks = [];
  let at = 0;
  const takeWhile = (goesOn) => {
    const first = at;
    while (at < lines.length && goesOn(lines[at], at)) at++;
    return lines.slice(first, at);
  };
  const startsTable = (line, place) => line.trim().startsWith("|") && TABLE_RULE.test(lines[place + 1] ?? "");
  const isProse = (line, place) =>
    line.trim() && ![FENCE, HEADING, ITEM, /^>/].some((kind) => kind.test(line)) && !startsTable(line, place);
  while (at < lines.length) {
    const line = lines[at];
    if (FENCE.test(line)) {
      const [, indent, fence, language] = line.match(FENCE);
      const closes = (inner) => inner.trim().startsWith(fence) && /^[`~]+$/.test(inner.trim());
      at++;
      const code = takeWhile((inner) => !closes(inner)).map((inner) => inner.startsWith(indent) ? inner.slice(indent.length) : inner);
      blocks.push(codeBlock(language, code.join("\n")));
      at++;
    } else if (HEADING.test(line)) {
      const [, marks, title] = lines[at++].match(HEADING);
      blocks.push(element(`h${Math.min(6, marks.length + 1)}`, {}, ...spans(title)));
    } else if (ITEM.test(line)) {
      blocks.push(list(takeWhile((inner) => ITEM.test(inner))));
    } else if (line.startsWith(">")) {
      const quoted = takeWhile((inner) => inner.startsWith(">")).map((inner) => inner.replace(/^> ?/, ""));
      blocks.push(element("blockquote", {}, element("p", {}, ...spans(quoted.join("\n")))));
    } else if (startsTable(line, at)) {
      blocks.push(table(takeWhile((inner) => inner.trim().startsWith("|"))));
    } else if (line.trim()) {
      blocks.push(element("p", {}, ...spans(takeWhile(isProse).join("\n"))));
    } else {
      at++;
    }
  }
  return blocks;
}
