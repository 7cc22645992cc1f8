// The words around an answer: how far it is, how it ended, and what it was not shown.

import { counted, joined, number } from "../lib/words.js";
import { server } from "../server/status.js";

// After this long, the last speed says nothing about the present.
const STALL_SECONDS = 3;
const ENDINGS = {
  limit: "Cut at the token limit",
  context: "Cut because the context is full",
  stopped: "Stopped",
  unfinished: "Unfinished",
};

const speed = (value) => value > 0 && `${value.toFixed(1)} tokens/s`;

export function progressCaption(answer) {
  const silence = Math.floor((performance.now() - answer.lastNews) / 1000);
  const isStalled = silence >= STALL_SECONDS;
  if (isStalled && ["silent", "down"].includes(server.state)) return `The server has not responded for ${silence} s`;
  switch (answer.phase) {
    case "sending": return "Sending…";
    case "loading": return "Loading the model…";
    case "queued": return isStalled ? "Waiting behind other requests…" : "Reading…";
    case "reading": return `Reading… ${number(answer.readTokens)} of ${counted(answer.promptTokens, "token")}`;
    default:
      if (isStalled) return `Nothing new for ${silence} s`;
      return joined(answer.message.text ? "Writing…" : "Reasoning…", speed(answer.speed), counted(answer.tokens, "token"));
  }
}

export function endCaption({ ending, figures }) {
  return joined(
    Object.hasOwn(ENDINGS, ending) && ENDINGS[ending],
    speed(figures.speed),
    figures.tokens > 0 && counted(figures.tokens, "token"),
    figures.cached > 0 && figures.prompt > 0 && `${Math.round((100 * figures.cached) / figures.prompt)}% of the prompt cached`,
    figures.drafted > 0 && `${figures.accepted ?? 0} of ${figures.drafted} drafts kept`,
  );
}

export function omissionCaption({ dropped, unseen }) {
  return [
    dropped > 0 && `The context is full, so the model did not see the first ${counted(dropped, "message")}.`,
    unseen > 0 && `This model reads only text, so it did not see ${counted(unseen, "image")}.`,
  ].filter(Boolean).join(" ");
}
