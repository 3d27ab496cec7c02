// The served models, and how the page describes one.
import { element } from "./dom.js";

export const models = new Map();

export function kind(model) {
  return model.rank ? `rank ${model.rank} on ${model.model}` : `${model.weights} on ${model.engine}`;
}

export function evidence(model) {
  const found = model.evidence;
  const plain = (text) => element("p", { className: "evidence quiet" }, text);
  if (model.is_unknown) return plain(`The server did not give the evidence of ${model.version}.`);
  if (!found) return plain("Not verified: run okazu verify.");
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
