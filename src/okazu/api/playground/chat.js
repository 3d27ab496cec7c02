// Chat: the model reads the turns that are shown, and a card says so where it does not.
import { ask, newAnswer } from "./asking.js";
import { newCard } from "./card.js";
import { run, setPrompt, showDefaults, stop } from "./composer.js";
import { $, element, following, scrollToEnd } from "./dom.js";
import { setImages, thumbnails, userMessage } from "./images.js";
import { evidence, kind, models } from "./models.js";
import { save, saved } from "./saved.js";

const LEFT_OUT = "later messages are sent without this turn";

function showTurn(turn) {
  const question = element("p", { className: "question" }, ...thumbnails(turn.images), turn.question);
  // The turn moves to the end, because the turns after it were answered without its new answer.
  const onRetry = () =>
    run((settings, signal) => {
      saved.turns = saved.turns.filter((other) => other !== turn);
      [question, card].forEach((part) => part.remove());
      return chat(turn.question, turn.images, settings, signal, turn.answer.model);
    });
  const { card, update } = newCard(turn.answer, { onRetry });
  $("transcript").append(question, card);
  return update;
}

export async function chat(question, images, settings, signal, model = models.get($("model").value)) {
  const turn = { question, images, answer: newAnswer(model) };
  const { answer } = turn;
  const earlier = saved.turns.filter((other) => other.answer.state !== "failed");
  const isAlone = !model.chat || !$("remember").checked;
  if (isAlone && earlier.length) answer.notes.push("asked without the earlier messages");
  const messages = (isAlone ? [] : earlier).flatMap((other) => [
    userMessage(other.question, other.images),
    { role: "assistant", content: other.answer.text },
  ]);
  saved.turns.push(turn);
  const update = showTurn(turn);
  if ($("prompt").value === question) setPrompt("");
  if (saved.images === images) setImages([]);
  scrollToEnd();
  await ask(answer, [...messages, userMessage(question, images)], settings, signal, () => {
    if (answer.state === "failed" && !answer.notes.includes(LEFT_OUT)) answer.notes.push(LEFT_OUT);
    update();
  });
  if (answer.version && $("model").value === model.id) {
    following(() => $("about").replaceChildren(evidence(answer.version)));
  }
  if (answer.state === "failed" && saved.turns.includes(turn)) {
    if (!$("prompt").value && !saved.images.length) {
      setPrompt(question);
      setImages(images ?? []);
    }
    if (!$("chat").hidden) scrollToEnd();
  }
}

export function showChatDefaults() {
  showDefaults($("chat").hidden ? {} : models.get($("model").value)?.defaults);
}

function showModel() {
  const model = models.get($("model").value);
  $("remember").disabled = !model.chat;
  // Most adapters were trained on single questions, and answer worse after earlier ones.
  $("remember").checked = model.chat && (saved.remember ?? !model.rank);
  $("about").replaceChildren(evidence(model));
  showChatDefaults();
}

// Call it whenever the list of models is new.
export function showChat() {
  $("model").replaceChildren(...[...models.values()].map((model) => new Option(`${model.id} (${kind(model)})`, model.id)));
  if (models.has(saved.model)) $("model").value = saved.model;
  else if (saved.model) {
    $("problem").textContent = `${saved.model} is not served any more, so ${$("model").value} is chosen.`;
    saved.model = saved.remember = null;
  }
  showModel();
  if (!$("transcript").children.length) saved.turns.forEach(showTurn);
  if (!$("chat").hidden) scrollToEnd();
}

$("clear").onclick = () => {
  stop();
  saved.turns = [];
  save();
  $("transcript").replaceChildren();
  $("prompt").focus();
};
$("model").onchange = () => {
  [saved.model, saved.remember] = [$("model").value, null];
  showModel();
};
$("remember").onchange = () => (saved.remember = $("remember").checked);
