// Colours a line of code: its comments, strings, numbers and keywords.

import { element } from "../lib/dom.js";

const MAX_LINE = 2000;
const KEYWORDS = new Set(`and as async await break case catch class const continue def default defer do done elif else end enum
  esac except export extends false False fi finally fn for from func function if impl import in interface is lambda let loop
  match mod mut new nil None not null or package private protected pub public raise return self static struct switch then this
  throw trait true True try type use using var void while with yield SELECT FROM WHERE JOIN ON GROUP ORDER BY INSERT INTO VALUES
  UPDATE SET DELETE CREATE TABLE AND OR NOT NULL AS LIMIT`.split(/\s+/));
// What may span lines: its opening, its end, and its class.
const SPANS = { "/*": ["*/", "comment"], '"""': ['"""', "string"], "'''": ["'''", "string"], "`": ["`", "string"] };

const QUOTED = /"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'/;
// Here a lone apostrophe may begin a lifetime.
const QUOTED_OR_CHARACTER = /"(?:\\.|[^"\\])*"|'(?:\\[^']+|[^'\\])'/;
const FAMILIES = [
  ["python py ruby rb sh bash shell zsh toml yaml yml r perl dockerfile makefile", /(?<!\S)#.*/, /"""|'''/, QUOTED],
  ["javascript js jsx typescript ts tsx go json php dart", /\/\/.*/, /\/\*|`/, QUOTED],
  ["rust rs c cpp c++ java kotlin swift csharp cs c# scala zig", /\/\/.*/, /\/\*/, QUOTED_OR_CHARACTER],
  ["sql lua", /--.*/, /\/\*/, QUOTED],
];
const PATTERNS = new Map(FAMILIES.flatMap(([names, comment, opening, string]) => {
  const groups = `(?<comment>${comment.source})|(?<opening>${opening.source})|(?<string>${string.source})`;
  const pattern = new RegExp(`${groups}|(?<number>\\d[\\w.]*)|[A-Za-z_]\\w*`, "g");
  return names.split(" ").map((name) => [name, pattern]);
}));

// `unclosed` is the opening of a comment or a string that has not ended.
export function highlight(line, language, unclosed) {
  const pattern = PATTERNS.get(language.toLowerCase());
  if (!pattern || line.length > MAX_LINE) return { parts: [line], unclosed };
  const parts = [];
  let done = 0;
  const mark = (start, end, className) => {
    parts.push(line.slice(done, start), element("span", { className }, line.slice(start, end)));
    pattern.lastIndex = done = end;
  };
  const markSpan = (start, inside, opening) => {
    const [closing, className] = SPANS[opening];
    const end = line.indexOf(closing, inside);
    mark(start, end < 0 ? line.length : end + closing.length, className);
    unclosed = end < 0 ? opening : undefined;
  };
  pattern.lastIndex = 0;
  if (unclosed) markSpan(0, 0, unclosed);
  for (let found; (found = pattern.exec(line)); ) {
    const className = Object.keys(found.groups).find((name) => found.groups[name]);
    if (className === "opening") markSpan(found.index, pattern.lastIndex, found[0]);
    else if (className || KEYWORDS.has(found[0])) mark(found.index, pattern.lastIndex, className ?? "keyword");
  }
  return { parts: [...parts, line.slice(done)], unclosed };
}
