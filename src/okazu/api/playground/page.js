// The page's start: the key, the list of models, and the choice between Chat and Compare.
import { chat, showChat, showChatDefaults } from "./chat.js";
import { compare, showCompare } from "./compare.js";
import { run } from "./composer.js";
import { $ } from "./dom.js";
import { models } from "./models.js";
import { saved } from "./saved.js";
import { explained, listModels } from "./server.js";

async function load() {
  let listed;
  try {
    listed = await listModels();
  } catch (error) {
    $("trouble").textContent = error.code === "invalid_api_key" ? "" : explained(error);
    return;
  }
  $("trouble").textContent = listed.length ? "" : "This server has no model to chat with.";
  [$("unlock").hidden, $("workspace").hidden] = [true, !listed.length];
  [$("key").value, $("refused").textContent] = ["", ""];
  if (!listed.length) return;
  models.clear(); // Another key may have other models.
  for (const model of listed) models.set(model.id, model);
  $("attach").hidden = !listed.some((model) => model.reads_images);
  showChat();
  showCompare();
  $("prompt").focus({ preventScroll: true });
}

function showMode() {
  const mode = location.hash === "#compare-mode" ? "compare" : "chat";
  $("mode").querySelector(`[value=${mode}]`).checked = true;
  [$("chat").hidden, $("compare").hidden] = [mode !== "chat", mode !== "compare"];
  showChatDefaults();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("prompt").value;
  const send = $("chat").hidden ? compare : chat;
  if (question.trim() || saved.images.length) run((settings, signal) => send(question, saved.images, settings, signal));
};
$("mode").onchange = () => {
  location.hash = `${$("mode").querySelector(":checked").value}-mode`;
  showMode();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  load();
};
addEventListener("hashchange", showMode);
addEventListener("pageshow", () => setTimeout(showMode)); // after the browser has restored the form
showMode();
load();
