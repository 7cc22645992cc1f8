// The conversation. It lives in this tab alone, and so does the key.

const [log, message, models] = ["log", "message", "model"].map(byId);
let turns = [];
let images = [];
let answering = null;

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

// Paths are relative, so that the page works behind a proxy's prefix.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401 && byId("unlock").hidden) {
    byId("unlock").hidden = false;
    byId("key").focus();
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

function explain(error) {
  return error instanceof TypeError ? "The server cannot be reached. Check that it is still running." : error.message;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

// Keeps the end in view, unless the reader has scrolled away from it.
function changeLog(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function answerView() {
  const thought = element("div", {});
  const reasoning = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), thought);
  const body = element("div", {});
  const summary = element("p", { className: "summary" }, "Reading…");
  const article = element("article", { className: "assistant", ariaLabel: "Answer", ariaBusy: "true" }, reasoning, body, summary);
  const show = (turn, status) => changeLog(() => {
    thought.textContent = turn.reasoning_content;
    if (turn.content && !body.hasChildNodes()) reasoning.open = false;
    reasoning.hidden = !turn.reasoning_content;
    // Blocks that have not changed stay, and with them the focus and the selection.
    const blocks = markdown(turn.content);
    const same = blocks.findIndex((block, at) => !block.isEqualNode(body.children[at] ?? null));
    const kept = same < 0 ? blocks.length : same;
    while (body.children.length > kept) body.lastChild.remove();
    body.append(...blocks.slice(kept));
    summary.textContent = status;
  });
  return { article, show };
}

function describe(usage, seconds, reason) {
  const { completion_tokens: count, completion_tokens_details: details } = usage;
  return [
    count > 1 && seconds > 0 ? `${count} tokens at ${((count - 1) / seconds).toFixed(1)} a second` : `${count} tokens`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} cached`,
    details.drafted_tokens > 0 && `${details.accepted_tokens} of ${details.drafted_tokens} drafts kept`,
    reason === "length" && "cut at the limit",
  ].filter(Boolean).join(" · ");
}

// Streams into `turn`, and returns a line about it.
async function answer(turn, view, signal) {
  const body = JSON.stringify({ model: models.value, messages: turns, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  let first, reason, frame;
  try {
    for await (const { error, usage, choices } of chunks(response)) {
      if (error) throw new Error(error.message);
      const { delta = {}, finish_reason } = choices[0] ?? {};
      turn.content += delta.content ?? "";
      turn.reasoning_content += delta.reasoning_content ?? "";
      reason ??= finish_reason;
      if (turn.content || turn.reasoning_content) first ??= performance.now();
      if (usage) return describe(usage, (performance.now() - first) / 1000, reason);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        view.show(turn, first ? "Writing…" : "Reading…");
      });
    }
    throw new Error("The answer broke off.");
  } finally {
    cancelAnimationFrame(frame);
  }
}

async function send() {
  const [text, sent, conversation] = [message.value, images, turns];
  if (!text.trim() && !sent.length) return;
  const parts = sent.map((url) => ({ type: "image_url", image_url: { url } }));
  turns.push({ role: "user", content: sent.length ? [...parts, { type: "text", text }] : text });
  const pictures = sent.map((src) => element("img", { src, alt: "An image that you sent" }));
  const question = element("article", { className: "user", ariaLabel: "You" }, ...pictures, text);
  const [turn, view] = [{ role: "assistant", content: "", reasoning_content: "" }, answerView()];
  log.append(question, view.article);
  log.scrollTop = log.scrollHeight;
  compose("", []);
  notify("");
  const { signal } = (answering = new AbortController());
  byId("send").textContent = "Stop";
  const status = await answer(turn, view, signal).catch((error) => {
    if (!signal.aborted) notify(explain(error));
    return signal.aborted ? "Stopped" : "Failed";
  });
  answering = null;
  byId("send").textContent = "Send";
  if (turn.content || turn.reasoning_content || !["Stopped", "Failed"].includes(status)) {
    conversation.push(turn);
    view.show(turn, status);
    view.article.ariaBusy = "false";
    byId("announcement").textContent = `${turn.content} ${status}`;
  } else if (conversation === turns) {
    // Nothing came of it, so the message goes back to where it can be changed.
    turns.pop();
    [question, view.article].forEach((article) => article.remove());
    compose([text, message.value].filter(Boolean).join("\n"), [...sent, ...images]);
  }
}

function compose(text, attached) {
  images = attached;
  if (message.value !== text) message.value = text;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight + 2}px`;
  byId("attachments").replaceChildren(...images.map((src, nth) => {
    const onclick = () => (compose(message.value, images.toSpliced(nth, 1)), message.focus());
    const picture = element("img", { src, alt: `Remove image ${nth + 1}` });
    return element("li", {}, element("button", { type: "button", title: "Remove", onclick }, picture));
  }));
}

async function attach(files) {
  for (const file of files) {
    if (!byId("files").accept.split(",").includes(file.type)) {
      notify(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
      continue;
    }
    const reader = new FileReader();
    await new Promise((done) => ((reader.onloadend = done), reader.readAsDataURL(file)));
    if (reader.error) notify(`${file.name} could not be read.`);
    else compose(message.value, [...images, reader.result]);
  }
}

async function refresh() {
  if (!models.length) {
    const { data } = await (await call("v1/models")).json();
    models.replaceChildren(...data.filter(({ task }) => task === "generate").map(({ id }) => new Option(id, id)));
  }
  showFigures(await (await call("metrics")).text(), models.value);
}

async function watch() {
  if (!document.hidden && byId("unlock").hidden) await refresh().catch(() => (byId("speed").textContent = "–"));
  setTimeout(watch, FIGURES_EVERY_MS);
}

byId("compose").onsubmit = (event) => {
  event.preventDefault();
  if (answering) answering.abort();
  else send();
};
byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  try {
    await refresh();
    byId("unlock").hidden = true;
    notify("");
    message.focus();
  } catch (error) {
    notify(error.status === 401 ? "That is not the server's key." : explain(error));
  }
};
byId("clear").onclick = () => {
  answering?.abort();
  turns = [];
  log.replaceChildren();
  notify("");
  message.focus();
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = async ({ target }) => {
  await attach([...target.files]);
  target.value = "";
  message.focus();
};
message.oninput = () => compose(message.value, images);
message.onpaste = ({ clipboardData }) => void attach([...clipboardData.files]);
message.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!answering) send();
};
document.onkeydown = ({ key }) => void (key === "Escape" && answering?.abort());
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach([...event.dataTransfer.files]);
};
// Not `autofocus`: a browser applies that late, when the request for a key may have the focus.
message.focus();
watch();
