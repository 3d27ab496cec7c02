// Compare: one question and one set of settings, with a column for each model.
import { ask, newAnswer } from "./asking.js";
import { newCard } from "./card.js";
import { run } from "./composer.js";
import { $, element } from "./dom.js";
import { thumbnails, userMessage } from "./images.js";
import { models } from "./models.js";
import { saved } from "./saved.js";

const FIRST_TICKED = 3;
const ticked = () => [...$("choices").querySelectorAll(":checked")].map((box) => box.value);

function askColumn(column, update, signal) {
  const { question, images, settings } = saved.comparison;
  return ask(column.answer, [userMessage(question, images)], settings, signal, update);
}

function newColumn(column) {
  const onRetry = () =>
    run((_, signal) => {
      column.answer = newAnswer(column.answer.model);
      const again = newColumn(column);
      shown.card.replaceWith(again.card);
      return askColumn(column, again.update, signal);
    });
  const shown = newCard(column.answer, { onRetry, hasEvidence: true });
  return shown;
}

function showColumns() {
  const { question, images, columns } = saved.comparison;
  const shown = columns.map(newColumn);
  Object.assign($("asked"), { title: question, hidden: false }).replaceChildren(...thumbnails(images), question);
  $("columns").replaceChildren(...shown.map(({ card }) => card));
  return shown;
}

export async function compare(question, images, settings, signal) {
  const columns = ticked().map((id) => ({ answer: newAnswer(models.get(id)) }));
  if (!columns.length) {
    $("problem").textContent = "Tick at least one model.";
    return;
  }
  saved.comparison = { question, images, settings, columns };
  for (const [index, { update }] of showColumns().entries()) await askColumn(columns[index], update, signal);
}

// Call it whenever the list of models is new.
export function showCompare() {
  const ids = [...models.keys()];
  const wanted = saved.ticked ?? ids.slice(0, FIRST_TICKED);
  const box = (id) => element("input", { type: "checkbox", value: id, checked: wanted.includes(id) });
  const labels = ids.map((id) => element("label", {}, box(id), id));
  $("choices").replaceChildren($("choices").querySelector("legend"), ...labels);
  if (saved.comparison && !$("columns").children.length) showColumns();
}

$("choices").onchange = () => (saved.ticked = ticked());
