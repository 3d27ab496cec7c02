// What comes from a model goes into the page as text, or as the HTML that the server made of its
// Markdown, in which the model's own HTML is escaped.
const $ = (id) => document.getElementById(id);
const models = new Map();
const AWAY = "The server did not answer. It may have stopped, or the network may be down.";
const FULL = "This chat has filled the model's context. Press New chat, or send a shorter message.";
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
let running = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds single bytes, and the server reads a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
  if (reply.ok) return reply;
  const error = (await reply.json().catch(() => null))?.error;
  if (reply.status === 401 && error?.code !== "local_only") {
    sessionStorage.removeItem("key");
    $("unlock").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key is not one of this server's." : "");
  }
  if (error?.code === "context_length_exceeded") throw new Error(FULL);
  throw new Error(error?.message ?? `The server answered ${reply.status}.`);
}

const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });
const explained = (error) => (error instanceof TypeError ? AWAY : error.message);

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
  const verdict = found.result === "passed" && !found.as_served ? "elsewhere" : found.result;
  const said = {
    passed: "✓ Passed verification",
    failed: "✗ Failed verification",
    elsewhere: `Not proven as served here: it passed on ${found.engine}`,
  };
  const mark = (check) => (check.passed === false ? "failed" : "");
  const checks = found.checks.map((check) =>
    element("li", { className: mark(check) }, `${check.name}: ${check.finding}`),
  );
  const summary = element("summary", { className: verdict }, said[verdict] ?? "Not proven: it has no reference and no examples");
  return element("details", { className: "evidence" }, summary, element("ul", {}, ...checks));
}

function card(model) {
  const made = $("answer").content.firstElementChild.cloneNode(true);
  made.querySelector("h2").append(model.id, " ", element("span", { className: "quiet" }, kind(model)));
  return made;
}

function settings() {
  const bad = [$("temperature"), $("length")].find((input) => !input.validity.valid);
  if (bad) {
    $("settings").open = true;
    $("problem").textContent = `${bad.labels[0].textContent.trim()}: ${bad.validationMessage}`;
    bad.focus();
    return null;
  }
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  return { temperature: number("temperature"), max_tokens: number("length"), system: $("system").value };
}

function request(model, messages, { system, ...sampling }) {
  const body = { model: model.id, stream: true, stream_options: { include_usage: true }, ...sampling };
  if (!model.chat) return ["v1/completions", { ...body, prompt: messages.at(-1).content }];
  const opening = system ? [{ role: "system", content: system }] : [];
  return ["v1/chat/completions", { ...body, messages: [...opening, ...messages] }];
}

async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // A page on plain HTTP has no clipboard, unless it is on localhost.
    const box = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
    box.select();
    document.execCommand("copy");
    box.remove();
  }
  button.textContent = "Copied";
}

async function render(text, into) {
  // Markdown would take the stars out of plain answers such as 30 6 * * 1.
  if (!/^(#{1,6} |```|[-*] \w|\d+\. |\|)|`.+`|\*\*\w|\]\(/m.test(text)) return;
  into.innerHTML = (await (await post("playground/markdown", { text })).json()).html;
  into.classList.add("rendered");
  for (const link of into.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of into.querySelectorAll("pre")) {
    code.after(element("button", { onclick: (event) => copy(code.textContent, event.target) }, "Copy code"));
  }
}

function finish(into, model, { text, id, figures }) {
  const part = (name) => into.querySelector(name);
  const send = (feedback) =>
    post("v1/feedback", { id, ...feedback })
      .then(() => "Thank you. `okazu dataset` will use this.", explained)
      .then((said) => (part(".said").textContent = said));
  [part(".text").textContent, part(".figures").textContent] = [text, figures];
  render(text, part(".text")).catch(() => {}); // The plain text stays.
  Object.assign(part(".copy"), { hidden: !text, onclick: (event) => copy(text, event.target) });
  for (const name of [".good", ".bad", ".correct"]) part(name).hidden = !(id && model.takes_feedback);
  for (const rating of ["good", "bad"]) part(`.${rating}`).onclick = () => send({ rating });
  const [form, box] = [part(".correction"), part("textarea")];
  part(".correct").onclick = () => {
    [form.hidden, box.value] = [false, box.value || text];
    box.focus();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    form.hidden = true;
    send({ correction: box.value });
  };
}

// A canary or a promotion may have answered, and its evidence is its own.
async function showVersion(model, version, into) {
  into.querySelector("h2 span").textContent = `${version}, ${kind(model)}`;
  const shown = into.querySelector(".evidence") ?? $("about").firstElementChild;
  const listed = await call("playground/models").then((reply) => reply.json()).catch(() => []);
  shown.replaceWith(evidence(listed.find((each) => each.model === model.model && each.version === version) ?? {}));
}

// It returns the answer, or nothing if that failed or was stopped.
async function ask(model, messages, chosen, into, retry) {
  const text = into.querySelector(".text");
  const began = performance.now();
  const notes = [];
  let first, reason, id;
  if (!model.chat && (chosen.system || messages.length > 1)) notes.push("takes the last message alone");
  into.ariaBusy = "true";
  try {
    const reply = await post(...request(model, messages, chosen), running.signal);
    const version = reply.headers.get("x-okazu-version");
    if (model.rank) showVersion(model, version, into);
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
      if (atEnd && !$("chat").hidden) scrollTo(0, document.documentElement.scrollHeight);
      reason = choice?.finish_reason ?? reason;
      if (choice?.probability != null) notes.unshift(`probability ${(100 * choice.probability).toFixed(1)}%`);
      const seconds = (performance.now() - first) / 1000;
      if (usage?.completion_tokens > 1 && seconds > 0.005) {
        notes.push(`${Math.round((usage.completion_tokens - 1) / seconds)} tokens/s`);
      }
    }
    id = reply.headers.get("x-okazu-answer");
    if (reason === "length") notes.push("cut at the limit");
    if (reason === "content_filter") notes.push("blocked by a filter");
  } catch (error) {
    if (error.name === "AbortError") notes.push("stopped");
    else {
      into.querySelector(".error").textContent = explained(error);
      Object.assign(into.querySelector(".retry"), { hidden: error.message === FULL, onclick: () => run(retry) });
    }
  }
  const answer = { text: text.textContent, id, figures: notes.join(" · ") };
  into.ariaBusy = "false";
  finish(into, model, answer);
  return id && answer;
}

function showTurn(question, model) {
  const shown = [element("p", { className: "question" }, question), card(model)];
  $("transcript").append(...shown);
  return shown;
}

function keep(kept) {
  turns = kept;
  try {
    sessionStorage.setItem("turns", JSON.stringify(turns));
  } catch {
    sessionStorage.removeItem("turns"); // It is too long for the browser to keep.
  }
}

async function chat(question, chosen) {
  const model = models.get($("model").value);
  const earlier = $("remember").checked ? turns : [];
  const messages = earlier.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.text },
  ]);
  const shown = showTurn(question, model);
  const retry = (again) => {
    shown.forEach((each) => each.remove());
    return chat(question, again);
  };
  if ($("prompt").value === question) $("prompt").value = "";
  scrollTo(0, document.documentElement.scrollHeight);
  const answer = await ask(model, [...messages, { role: "user", content: question }], chosen, shown[1], retry);
  if (answer && shown[1].isConnected) keep([...turns, { question, model, ...answer }]);
  if (!answer) {
    $("prompt").value ||= question;
    scrollTo(0, document.documentElement.scrollHeight);
  }
}

async function compare(question, chosen) {
  const ticked = [...$("choices").querySelectorAll(":checked")].map((box) => models.get(box.value));
  if (!ticked.length) $("problem").textContent = "Tick at least one model.";
  const cards = ticked.map(card);
  cards.forEach((each, index) => each.append(evidence(ticked[index])));
  Object.assign($("asked"), { textContent: question, title: question, hidden: false });
  $("columns").replaceChildren(...cards);
  for (const [index, model] of ticked.entries()) {
    await ask(model, [{ role: "user", content: question }], chosen, cards[index], (again) => compare(question, again));
  }
}

// The settings are read once, so that every column of a comparison has the same.
async function run(work) {
  if (running) return;
  $("problem").textContent = "";
  const chosen = settings();
  if (!chosen) return;
  running = new AbortController();
  $("prompt").focus({ preventScroll: true });
  [$("send").disabled, $("stop").disabled] = [true, false];
  await work(chosen);
  running = null;
  if (document.activeElement === $("stop")) $("prompt").focus();
  [$("send").disabled, $("stop").disabled] = [false, true];
}

async function load() {
  try {
    const listed = await (await call("playground/models")).json();
    const isFirst = !models.size;
    $("trouble").textContent = listed.length ? "" : "This server has no model to chat with.";
    [$("unlock").hidden, $("workspace").hidden] = [true, !listed.length];
    for (const model of listed.filter(({ id }) => !models.has(id))) {
      const box = element("input", { type: "checkbox", value: model.id, checked: models.size < 3 });
      $("choices").append(element("label", {}, box, model.id));
      $("model").append(new Option(`${model.id} (${kind(model)})`, model.id));
      models.set(model.id, model);
    }
    if (!isFirst || !listed.length) return;
    for (const turn of turns) finish(showTurn(turn.question, turn.model)[1], turn.model, turn);
    if (models.has(turns.at(-1)?.model.id)) $("model").value = turns.at(-1).model.id;
    $("model").onchange();
    $("prompt").focus();
  } catch (error) {
    $("trouble").textContent = explained(error);
  }
}

function showMode() {
  const mode = location.hash === "#compare-mode" ? "compare" : "chat";
  $("mode").querySelector(`[value=${mode}]`).checked = true;
  [$("chat").hidden, $("compare").hidden] = [mode !== "chat", mode !== "compare"];
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("prompt").value;
  if (question.trim()) run((chosen) => ($("chat").hidden ? compare : chat)(question, chosen));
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
  keep([]);
  $("transcript").replaceChildren();
  $("prompt").focus();
};
$("model").onchange = () => {
  const model = models.get($("model").value);
  // Most adapters were trained on single questions, and answer worse after earlier ones.
  $("remember").checked = !model.rank;
  $("about").replaceChildren(evidence(model));
};
$("mode").onchange = () => (location.hash = `${$("mode").querySelector(":checked").value}-mode`);
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  load();
};
addEventListener("hashchange", showMode);
addEventListener("pageshow", () => setTimeout(showMode)); // after the browser has restored the form
showMode();
load();
