// Calls the server. Paths are relative, so that the page works behind a proxy's prefix.

export class ServerFault extends Error {
  constructor(code, message = "", param = "") {
    super(message);
    Object.assign(this, { code, param });
  }
}

export function setKey(key) {
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
}

// A header is made of bytes, and the server compares them with its key's UTF-8.
function authorization() {
  const key = sessionStorage.getItem("key")?.replace(/\p{Cc}/gu, "");
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

export async function call(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = { "content-type": "application/json", ...authorization() };
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body), cache: "no-store" }).catch(() => {
    throw new ServerFault(signal?.reason?.name === "TimeoutError" ? "silent" : "down");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ServerFault("locked");
  // Ollama's routes give a string, the others an object, and a proxy neither.
  const { error } = await response.json().catch(() => ({}));
  if (!error) throw new ServerFault(response.status > 501 ? "down" : "other", `The server answered ${response.status}`);
  throw new ServerFault(error.code ?? "other", error.message ?? error, error.param ?? "");
}

// The values of a reply that is a stream of JSON lines.
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerFault("broken");
    const whole = (pending + value).split("\n");
    pending = whole.pop();
    for (const line of whole) yield JSON.parse(line);
  }
}
