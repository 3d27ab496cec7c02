// Whatever comes from a model or the server goes into the page as text nodes, never as HTML.
const $ = (id) => document.getElementById(id);
const models = new Map();
let history = [];
let running = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key is not one of this server's." : "");
  }
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${reply.status}.`);
}

async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(Boolean)) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function kind(model) {
  return model.rank ? `rank ${model.rank} on ${model.model}` : `${model.weights} on ${model.engine}`;
}

function evidence(model) {
  const found = model.evidence;
  if (!found) return element("p", { className: "evidence quiet" }, "Not verified: run okazu verify.");
  const place = found.as_served ? "" : ` on ${found.engine}, not as served here`;
  const verdict = found.passed ? "✓ Passed" : "✗ Failed";
  const mark = (check) => (check.passed === false ? "failed" : "");
  const checks = found.checks.map((check) =>
    element("li", { className: mark(check) }, `${check.name}: ${check.finding}`),
  );
  const summary = element("summary", { className: found.passed ? "passed" : "failed" }, `${verdict} verification${place}`);
  return element("details", { className: "evidence" }, summary, element("ul", {}, ...checks));
}

function card(model) {
  const made = $("answer").content.firstElementChild.cloneNode(true);
  made.querySelector("h2").append(model.id, " ", element("span", { className: "quiet" }, kind(model)));
  return made;
}

function request(model, messages) {
  const body = { model: model.id, stream: true, stream_options: { include_usage: true } };
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  if ($("length").value) body.max_tokens = $("length").valueAsNumber;
  if (!model.chat) return ["v1/completions", { ...body, prompt: messages.at(-1).content }];
  const opening = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return ["v1/chat/completions", { ...body, messages: [...opening, ...messages] }];
}

async function ask(model, messages, into) {
  const [text, figures] = [".text", ".figures"].map((name) => into.querySelector(name));
  const [path, body] = request(model, messages);
  const began = performance.now();
  const notes = [];
  let first, reason;
  if (!model.chat && ($("system").value || messages.length > 1)) notes.push("takes the last message alone");
  into.ariaBusy = "true";
  try {
    const reply = await call(path, { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const { choices: [choice], usage } of chunks(reply)) {
      if (!first) {
        first = performance.now();
        notes.push(`${Math.round(first - began)} ms to first token`);
      }
      const atEnd = innerHeight + scrollY > document.documentElement.scrollHeight - 80;
      const thought = (choice?.delta ?? choice)?.reasoning_content;
      if (thought) {
        into.querySelector(".reasoning").hidden = false;
        into.querySelector(".reasoning p").append(thought);
      }
      text.append(choice?.delta?.content ?? choice?.text ?? "");
      if (atEnd) scrollTo(0, document.documentElement.scrollHeight);
      reason = choice?.finish_reason ?? reason;
      const seconds = (performance.now() - first) / 1000;
      if (usage?.completion_tokens > 1 && seconds > 0.005) {
        notes.push(`${Math.round((usage.completion_tokens - 1) / seconds)} tokens/s`);
      }
    }
    if (reason === "length") notes.push("cut at the limit");
    if (reason === "content_filter") notes.push("blocked by a filter");
  } catch (error) {
    if (error.name === "AbortError") notes.push("stopped");
    else into.querySelector(".error").textContent = error.message;
  }
  into.ariaBusy = "false";
  figures.textContent = notes.join(" · ");
  return text.textContent;
}

async function chat(question) {
  const model = models.get($("model").value);
  const [into, earlier] = [card(model), history];
  $("prompt").value = "";
  $("transcript").append(element("p", { className: "question" }, question.content), into);
  scrollTo(0, document.documentElement.scrollHeight);
  const content = await ask(model, [...earlier, question], into);
  if (content) earlier.push(question, { role: "assistant", content });
  else $("prompt").value ||= question.content;
}

async function compare(question) {
  const chosen = [...$("choices").querySelectorAll(":checked")].map((box) => models.get(box.value));
  if (!chosen.length) $("problem").textContent = "Tick at least one model.";
  const cards = chosen.map(card);
  cards.forEach((each, index) => each.append(evidence(chosen[index])));
  $("columns").replaceChildren(...cards);
  for (const [index, model] of chosen.entries()) await ask(model, [question], cards[index]);
}

async function load() {
  try {
    const listed = await (await call("playground/models")).json();
    $("problem").textContent = "";
    [$("unlock").hidden, $("workspace").hidden] = [true, false];
    for (const model of listed.filter(({ id }) => !models.has(id))) {
      const box = element("input", { type: "checkbox", value: model.id, checked: models.size < 3 });
      $("choices").append(element("label", {}, box, model.id));
      $("model").append(new Option(`${model.id} (${kind(model)})`, model.id));
      models.set(model.id, model);
    }
    $("model").onchange();
    $("prompt").focus();
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running || !$("prompt").value.trim()) return;
  running = new AbortController();
  $("problem").textContent = "";
  $("prompt").focus();
  [$("send").disabled, $("stop").disabled] = [true, false];
  await ($("chat").hidden ? compare : chat)({ role: "user", content: $("prompt").value });
  running = null;
  if (document.activeElement === $("stop")) $("prompt").focus();
  [$("send").disabled, $("stop").disabled] = [false, true];
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("clear").onclick = () => {
  running?.abort();
  history = [];
  $("transcript").replaceChildren();
  $("prompt").focus();
};
$("model").onchange = () => $("about").replaceChildren(evidence(models.get($("model").value)));
$("mode").onchange = () => {
  const mode = $("mode").querySelector(":checked").value;
  [$("chat").hidden, $("compare").hidden] = [mode !== "chat", mode !== "compare"];
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  load();
};
$("mode").onchange();
load();
