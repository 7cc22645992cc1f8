// Answers that are being written. Each goes on while another conversation is in view.

import { change, conversationDeleted } from "../data/conversations.js";
import { signal } from "../lib/signal.js";
import { trees } from "../markdown/trees.js";
import { ServerFault, call, lines } from "../server/api.js";
import { explain } from "../server/faults.js";
import { refresh, server } from "../server/status.js";
import { modelFor } from "./model-choice.js";
import { request } from "./request.js";

const SAVE_EVERY_MS = 1000;

// By their conversation's id.
export const answers = new Map();
// Each gives the answer.
export const answerGrew = signal();
export const answerEnded = signal();

conversationDeleted.listen(({ id }) => answers.get(id)?.stop());

export class Answer {
  // sending, loading, queued, reading or writing.
  phase = "sending";
  promptTokens = 0;
  readTokens = 0;
  tokens = 0;
  // The time and the count of tokens when the first text came.
  first = null;
  lastNews = performance.now();
  #lastSave = 0;
  #control = new AbortController();
  #nameAt;

  // `message` is the assistant's, and empty.
  constructor(conversation, message) {
    Object.assign(this, { conversation, message });
    answers.set(conversation.id, this);
  }

  stop() {
    this.#control.abort();
  }

  get speed() {
    const seconds = (this.lastNews - this.first?.time) / 1000;
    return seconds > 0.25 ? (this.tokens - this.first.tokens) / seconds : 0;
  }

  async write() {
    const { conversation, message } = this;
    try {
      await this.#listen();
    } catch (fault) {
      const isStopped = this.#control.signal.aborted;
      message.ending = isStopped ? "stopped" : "failed";
      message.error = isStopped ? "" : explain(fault, this.#nameAt);
    }
    answers.delete(conversation.id);
    change(conversation, { updated: Date.now() }, [message]);
    answerEnded.emit(this);
    refresh();
  }

  async #listen() {
    const { conversation, message } = this;
    const { signal } = this.#control;
    // The server may have been started again with other models.
    await Promise.race([refresh(), new Promise((resolve) => (signal.onabort = resolve))]);
    const model = modelFor(conversation);
    if (!model) throw server.fault ?? new ServerFault("other", "the server has no chat model. Get one under Models");
    const { body, unseen, nameAt } = request(conversation.record, conversation.upTo(message.parent), model);
    this.#nameAt = nameAt;
    Object.assign(message, { model: model.id, unseen });
    if (!model.loaded) this.phase = "loading";
    answerGrew.emit(this);
    for await (const line of lines(await call("page/answer", { body, signal }))) {
      if (line.type === "failed") throw new ServerFault(line.code, line.message);
      if (line.type === "finished") return void Object.assign(message, { ending: line.ending, figures: line.figures });
      if (line.type !== "pulse") this.#take(line);
    }
  }

  #take(line) {
    const now = (this.lastNews = performance.now());
    if (line.type === "accepted") {
      Object.assign(this, { phase: "queued", promptTokens: line.prompt });
      Object.assign(this.message, { model: line.model, dropped: line.dropped });
    } else if (line.type === "prefill") {
      Object.assign(this, { phase: "reading", readTokens: line.tokens });
    } else {
      const part = line.type;
      this.message[part] += line.text;
      trees[part].set(this.message, (trees[part].get(this.message) ?? []).slice(0, line.kept).concat(line.nodes));
      Object.assign(this, { phase: "writing", tokens: line.tokens });
      this.first ??= { time: now, tokens: line.tokens };
    }
    if (this.first && now - this.#lastSave > SAVE_EVERY_MS) {
      this.#lastSave = now;
      change(this.conversation, {}, [this.message]);
    }
    answerGrew.emit(this);
  }
}
