// A card's ratings and corrections. It shows only what the server has kept.
import { reveal } from "./dom.js";
import { save } from "./saved.js";
import { explained, post } from "./server.js";

export function offerFeedback(card, answer) {
  const part = (name) => card.querySelector(name);
  const [form, box] = [part(".correction"), part("textarea")];

  function show() {
    const isCorrected = answer.correction !== undefined;
    for (const rating of ["good", "bad"]) {
      // On the server too, a correction stands whatever rating follows.
      Object.assign(part(`.${rating}`), { hidden: isCorrected, ariaPressed: answer.rating === rating });
    }
    part(".correct").hidden = false;
    part(".said").textContent = isCorrected ? "Corrected" : answer.rating ? `Rated ${answer.rating}` : "";
    part(".corrected").textContent = answer.correction ?? "";
    form.hidden = answer.draft === undefined;
    part(".corrected").hidden = !isCorrected || !form.hidden;
  }

  async function send(feedback, kept = feedback) {
    part(".unsent").textContent = "";
    try {
      await post("v1/feedback", { id: answer.id, ...feedback });
      Object.assign(answer, kept);
      save();
    } catch (error) {
      part(".unsent").textContent = explained(error);
    }
    show();
    reveal(part(".feedback"));
  }

  for (const rating of ["good", "bad"]) part(`.${rating}`).onclick = () => send({ rating });
  part(".correct").onclick = () => {
    box.value = answer.draft ??= answer.correction ?? answer.text;
    show();
    box.focus({ preventScroll: true });
    reveal(form);
  };
  box.value = answer.draft ?? "";
  box.oninput = () => (answer.draft = box.value);
  part(".cancel").onclick = () => {
    answer.draft = undefined;
    part(".unsent").textContent = "";
    show();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    send({ correction: box.value }, { correction: box.value, draft: undefined });
  };
  show();
}
