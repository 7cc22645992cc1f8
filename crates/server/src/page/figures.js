// The live figures, from the server's metrics for the chosen model.

const byId = (id) => document.getElementById(id);
const FIGURES_EVERY_MS = 1000;
let lastFigures = null;

function parseMetrics(text, model) {
  const figures = {};
  for (const [, name, label, value] of text.matchAll(/^hf2q_(\w+)\{model="([^"]*)"\} (\S+)$/gm)) {
    if (label === model.replace(/["\\\n]/g, "_")) figures[name] = Number(value);
  }
  return figures;
}

function showFigures(text, model) {
  const now = { ...parseMetrics(text, model), model, time: performance.now() };
  const share = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");
  const written = lastFigures?.model === model ? now.generated_tokens_total - lastFigures.generated_tokens_total : 0;
  const bytes = now.memory_planned_bytes;
  const size = bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.round(bytes / 1e6)} MB`;
  const idle = now.requests_running > 0 ? "reading" : "idle";
  byId("speed").textContent = written > 0 ? `${((1000 * written) / (now.time - lastFigures.time)).toFixed(1)} tokens/s` : idle;
  byId("cache").textContent = share(now.cached_tokens_total, now.prompt_tokens_total);
  byId("drafts").textContent = share(now.accepted_tokens_total, now.drafted_tokens_total);
  byId("memory").textContent = now.model_loaded
    ? `up to ${size}, state ${share(now.state_held_tokens, now.state_capacity_tokens)} full`
    : "not loaded";
  lastFigures = now;
}
