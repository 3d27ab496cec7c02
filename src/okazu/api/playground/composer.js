// The prompt box, its settings, and the one piece of work that may run at a time.
import { $ } from "./dom.js";
import { save, saved } from "./saved.js";

let running = null;

export const stop = () => running?.abort();

// A setting that is left empty is not sent, so the answer is the one that clients get.
function settings() {
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  return { temperature: number("temperature"), max_tokens: number("length"), system: $("system").value };
}

export function described({ temperature, max_tokens, system }) {
  const parts = [];
  if (temperature !== undefined) parts.push(`temperature ${temperature}`);
  if (max_tokens !== undefined) parts.push(`at most ${max_tokens} tokens`);
  if (system) parts.push("your system prompt");
  return parts;
}

export function showDefaults(declared = {}) {
  $("temperature").placeholder = declared.temperature ?? "default";
  $("length").placeholder = declared.max_tokens ?? "default";
}

function showChanged() {
  const changed = described(settings()).join(", ");
  $("changed").textContent = changed && `: ${changed}`;
}

export function setPrompt(text) {
  $("prompt").value = saved.fields.prompt = text;
}

function checkSettings() {
  const bad = [$("temperature"), $("length")].find((input) => !input.validity.valid);
  $("problem").textContent = bad ? `${bad.labels[0].textContent.trim()}: ${bad.validationMessage}` : "";
  if (bad) {
    $("settings").open = true;
    bad.focus();
  }
  return !bad;
}

function showRunning() {
  [$("send").disabled, $("stop").disabled] = [Boolean(running), !running];
  document.body.classList.toggle("running", Boolean(running));
}

// `work` gets the settings, read once, and the signal of the Stop button.
export async function run(work) {
  if (running || !checkSettings()) return;
  running = new AbortController();
  $("prompt").focus({ preventScroll: true });
  showRunning();
  try {
    await work(settings(), running.signal);
  } finally {
    running = null;
    if (document.activeElement === $("stop")) $("prompt").focus({ preventScroll: true });
    showRunning();
    save();
  }
}

for (const id of ["prompt", "temperature", "length", "system"]) {
  $(id).value = saved.fields[id] ?? "";
  $(id).oninput = () => {
    saved.fields[id] = $(id).value;
    showChanged();
  };
  $(id).onchange = save;
}
showChanged();
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = stop;
document.addEventListener("keydown", (event) => event.key === "Escape" && stop());
addEventListener("beforeunload", stop); // A reload would otherwise look like a lost server.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingBottom = `${$("composer").offsetHeight + 24}px`;
}).observe($("composer"));
