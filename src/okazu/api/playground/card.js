// The card that shows an answer. What comes from a model goes into the page as text, or as the HTML
// that the server made of its Markdown, in which the model's own HTML is escaped.
import { $, copy, element, following } from "./dom.js";
import { offerFeedback } from "./feedback.js";
import { evidence, kind } from "./models.js";
import { post } from "./server.js";

// Markdown would take the stars out of plain answers such as 30 6 * * 1.
const MARKDOWN = /^(#{1,6} |```|[-*] \w|\d+\. |\|)|`.+`|\*\*\w|\]\(/m;

async function offerMarkdown(card, answer) {
  const [text, button] = [card.querySelector(".text"), card.querySelector(".raw")];
  const { html } = await (await post("playground/markdown", { text: answer.text })).json();
  function show() {
    Object.assign(button, { hidden: false, ariaPressed: Boolean(answer.isRaw) });
    text.classList.toggle("rendered", !answer.isRaw);
    if (answer.isRaw) text.textContent = answer.text;
    else text.innerHTML = html;
    for (const link of text.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    for (const code of text.querySelectorAll("pre")) {
      code.after(element("button", { onclick: (event) => copy(code.textContent, event.target) }, "Copy code"));
    }
  }
  button.onclick = () => {
    answer.isRaw = !answer.isRaw;
    show();
  };
  following(show);
}

// To set the whole text again would drop the reader's selection.
function extend(part, text) {
  const more = text.slice(part.textContent.length);
  if (more) part.append(more);
}

// Call its `update` whenever the answer has changed.
export function newCard(answer, { onRetry, hasEvidence = false }) {
  const card = $("answer").content.firstElementChild.cloneNode(true);
  const part = (name) => card.querySelector(name);
  let named, hasEnded;

  function showName(version) {
    const { id } = answer.model;
    const which = answer.version?.rank && version.version !== id ? `${version.version}, ` : "";
    part("h2").replaceChildren(id, " ", element("span", { className: "quiet" }, which + kind(version)));
    if (hasEvidence) part(".proof").replaceChildren(evidence(version));
  }

  function showProgress() {
    card.ariaBusy = answer.state === "running";
    part(".reasoning").hidden = !answer.reasoning;
    extend(part(".reasoning p"), answer.reasoning);
    extend(part(".text"), answer.text);
    const state = ["waiting", "stopped"].includes(answer.state) ? [answer.state] : [];
    part(".figures").textContent = [...state, ...answer.figures].join(" · ");
    part(".notes").textContent = answer.notes.join(" · ");
  }

  function showEnd() {
    part(".error").textContent = answer.error ?? "";
    Object.assign(part(".retry"), { hidden: answer.state === "done", onclick: onRetry });
    Object.assign(part(".copy"), { hidden: !answer.text, onclick: (event) => copy(answer.text, event.target) });
    if (answer.id && answer.model.takes_feedback) offerFeedback(card, answer);
    if (MARKDOWN.test(answer.text)) offerMarkdown(card, answer).catch(() => {}); // The plain text stays.
  }

  function update() {
    const version = answer.version ?? answer.model;
    if (version !== named) showName((named = version));
    if (hasEnded) return;
    showProgress();
    hasEnded = answer.state !== "waiting" && answer.state !== "running";
    if (hasEnded) showEnd();
  }

  update();
  return { card, update: () => following(update) };
}
