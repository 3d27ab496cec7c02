// Calls to the server, with this tab's key.
import { $ } from "./dom.js";

const AWAY = "The server did not answer. It may have stopped, or the network may be down.";

export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds single bytes, and the server reads a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
  if (reply.ok) return reply;
  const error = (await reply.json().catch(() => null))?.error;
  if (reply.status === 401 && error?.code !== "local_only") throw keyRefused(key);
  throw failure(error?.message ?? `The server answered ${reply.status}.`, error?.code);
}

export const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });
export const listModels = async () => (await call("playground/models")).json();
export const explained = (error) => (error instanceof TypeError ? AWAY : error.message);
const failure = (message, code) => Object.assign(new Error(message), { code });

function keyRefused(key) {
  sessionStorage.removeItem("key");
  if (key) $("refused").textContent = "That key is not one of this server's.";
  $("unlock").hidden = false;
  $("key").focus({ preventScroll: true });
  $("key").select();
  return failure("The server needs a valid API key. Enter one, and try again.", "invalid_api_key");
}

// Each item is a list of the chunks that arrived together.
export async function* arrivals(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    const data = lines.filter(Boolean).map((line) => line.slice("data: ".length));
    const chunks = data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield chunks.filter((chunk) => !chunk.error);
    const error = chunks.find((chunk) => chunk.error)?.error;
    if (error) throw failure(error.message, error.code);
    if (data.includes("[DONE]")) return;
  }
  throw new Error("The connection ended before the answer did.");
}
