// What outlasts a reload. It is kept in this tab only.
import { $ } from "./dom.js";

const UNKEPT = "This page holds more than the browser can keep, so a reload will lose its answers and images.";

export const saved = {
  fields: {},
  model: null,
  remember: null,
  ticked: null,
  images: [],
  turns: [],
  comparison: null,
  ...JSON.parse(sessionStorage.getItem("playground")),
};

// The reload itself ended these.
for (const { answer } of [...saved.turns, ...(saved.comparison?.columns ?? [])]) {
  if (answer.state === "waiting" || answer.state === "running") answer.state = "stopped";
}

function store(state) {
  try {
    sessionStorage.setItem("playground", JSON.stringify(state));
    return true;
  } catch {
    sessionStorage.removeItem("playground");
    return false;
  }
}

export function save() {
  const fits = store(saved);
  if (!fits) store({ ...saved, images: [], turns: [], comparison: null });
  $("unkept").textContent = fits ? "" : UNKEPT;
}

addEventListener("pagehide", save);
