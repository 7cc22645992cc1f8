// Says what went wrong in the page's words. The server's are meant for people who write requests.

import { number } from "../lib/words.js";

const WORDS = {
  down: "The server cannot be reached. Check that it is still running.",
  silent: "The server is not responding.",
  broken: "The connection to the server broke off.",
  locked: "The server needs its key.",
  server_stopping: "The server was stopped.",
  queue_full: "The server is busy. Try again in a moment.",
  memory_full: "The server is busy. Try again in a moment.",
  request_too_large: "This conversation is too large to send. Remove an attachment, or start a new chat.",
  reply_too_large: "The answer grew too large for the server's memory.",
  origin_not_allowed: "The server refuses pages opened under this name. Use its IP address, or start it with --auth-token.",
};

// The server's own words, without the names of a request's fields.
function plain(message) {
  const text = message
    .replace(/^model not found: /, "")
    .replace(/^the image in `[^`]*`/, "the image")
    .replace(/`messages[^`]*`/g, "the message")
    .replaceAll("`", "");
  return text.replace(/^[a-z]+ (?!is \d)/, (word) => word[0].toUpperCase() + word.slice(1)).replace(/(?<![.!?])$/, ".");
}

// `nameAt` gives the name of the attachment at a place in the request.
export function explain(fault, nameAt = () => undefined) {
  if (Object.hasOwn(WORDS, fault.code)) return WORDS[fault.code];
  const [, tokens, context] = fault.message.match(/(\d+) tokens > (\d+)/) ?? [];
  if (fault.code === "context_length_exceeded" && tokens) {
    const sizes = `${number(Number(tokens))} tokens, and the model's context holds ${number(Number(context))}`;
    return `This message is too long: it needs ${sizes}. Edit it, or start the server with a larger --ctx.`;
  }
  const name = nameAt(fault.param);
  return name ? `${name}: ${plain(fault.message)}` : plain(fault.message);
}
