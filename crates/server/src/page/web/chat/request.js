// From a conversation to a request.

const isImage = (attachment) => Boolean(attachment.image);

// Its fence is longer than any inside it.
function quoted({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

function content({ text, attachments }, sees) {
  const images = attachments.filter(isImage);
  const files = attachments.filter((attachment) => !isImage(attachment)).map(quoted);
  const unseen = sees ? [] : images.map(({ name }) => `(The image ${name} cannot be shown.)`);
  const words = [...unseen, ...files, text].filter(Boolean).join("\n\n").toWellFormed();
  if (!sees || !images.length) return words;
  return [...images.map(({ image: url }) => ({ type: "image_url", image_url: { url } })), { type: "text", text: words }];
}

// A message that was refused would be refused again, and with it every later one.
function withoutRefused(path) {
  const isRefusal = (message) => message?.ending === "failed" && !message.text;
  return path.filter((message, index) => !isRefusal(message) && !isRefusal(path[index + 1]));
}

// `path` ends with the question.
export function request({ system, sampling, thinking }, path, model) {
  const turns = withoutRefused(path);
  const first = system.trim() ? [{ role: "system", content: system }] : [];
  const messages = turns.map((message) => {
    if (message.role === "user") return { role: "user", content: content(message, model.sees) };
    return { role: "assistant", content: message.text.toWellFormed(), reasoning_content: message.reasoning.toWellFormed() };
  });
  const imagesOf = (message) => message?.attachments?.filter(isImage) ?? [];
  return {
    body: { ...sampling, model: model.id, messages: [...first, ...messages], ...(!thinking && { reasoning_effort: "none" }) },
    unseen: model.sees ? 0 : turns.flatMap(imagesOf).length,
    nameAt(param = "") {
      const [, message, part] = param.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
      return imagesOf(turns[message - first.length])[part]?.name;
    },
  };
}
