// Ask one model, and write what comes into an answer, which is plain data that can be saved.
import { described } from "./composer.js";
import { arrivals, explained, listModels, post } from "./server.js";

const ENDINGS = { length: "cut at the limit", content_filter: "blocked by a filter" };

// Its state goes from waiting to running, and then to done, stopped or failed.
export const newAnswer = (model) => ({ model, state: "waiting", text: "", reasoning: "", figures: [], notes: [] });

function request(model, messages, { system, ...sampling }) {
  const body = { model: model.id, stream: true, stream_options: { include_usage: true }, ...sampling };
  if (!model.chat && typeof messages.at(-1).content === "string") return ["v1/completions", { ...body, prompt: messages.at(-1).content }];
  const opening = system ? [{ role: "system", content: system }] : [];
  return ["v1/chat/completions", { ...body, messages: [...opening, ...messages] }];
}

// A canary or a promotion may have answered, and its evidence and filters are its own.
async function versionOf(model, version) {
  const listed = await listModels().catch(() => [model]);
  const found = listed.find((each) => each.model === model.model && each.version === version);
  return found ?? { ...model, version, evidence: null, is_unknown: true };
}

// `bursts` are the arrivals of text, each with its count of chunks and its time since the request.
function speed({ bursts, total, tokens }, isFiltered) {
  // What was held back arrives in a burst, whose pace says nothing of the model's.
  if (isFiltered || bursts.length < 2) {
    const whole = `${tokens} ${tokens === 1 ? "token" : "tokens"} in ${Math.round(total)} ms`;
    return tokens > 1 ? [whole, `${Math.round((1000 * tokens) / total)} tokens/s overall`] : [whole];
  }
  const [first] = bursts;
  const rate = (1000 * (tokens - first.count)) / (total - first.time);
  return [`${Math.round(first.time)} ms to first token`, `${Math.round(rate)} tokens/s`];
}

// It is rounded down, so that only a certain answer has 100%.
const percent = (probability) => `${(Math.floor(1000 * probability) / 10).toFixed(1)}%`;

async function read(reply, began, answer, onText) {
  const end = { bursts: [] };
  for await (const chunks of arrivals(reply)) {
    end.total = performance.now() - began;
    const before = answer.text.length + answer.reasoning.length;
    for (const { choices: [choice], usage } of chunks) {
      answer.reasoning += (choice?.delta ?? choice)?.reasoning_content ?? "";
      answer.text += choice?.delta?.content ?? choice?.text ?? "";
      end.reason ??= choice?.finish_reason;
      end.probability ??= choice?.probability;
      end.tokens ??= usage?.completion_tokens;
    }
    if (answer.text.length + answer.reasoning.length > before) end.bursts.push({ time: end.total, count: chunks.length });
    onText();
  }
  return end;
}

// It never throws: the answer's state says how it ended. `onChange` is called as it grows.
export async function ask(answer, messages, settings, signal, onChange) {
  const { model } = answer;
  answer.notes.push(...described(model.chat ? settings : { ...settings, system: "" }));
  if (!model.chat && settings.system) answer.notes.push("takes no system prompt");
  answer.state = "running";
  onChange();
  try {
    const began = performance.now();
    const reply = await post(...request(model, messages, settings), signal);
    const named = versionOf(model, reply.headers.get("x-okazu-version")).then((version) => {
      answer.version = version;
      onChange();
    });
    const end = await read(reply, began, answer, onChange);
    const { total, reason, probability } = end;
    await named;
    answer.figures =
      probability == null
        ? speed(end, answer.version.is_filtered)
        : [`probability ${percent(probability)}`, `${Math.round(total)} ms`];
    if (ENDINGS[reason]) answer.figures.push(ENDINGS[reason]);
    if (!answer.text.trim()) answer.figures.push("the answer is empty");
    Object.assign(answer, { state: "done", id: reply.headers.get("x-okazu-answer") });
  } catch (error) {
    if (error.name === "AbortError") answer.state = "stopped";
    else {
      const isTooLong = error.code === "context_length_exceeded";
      const advice = isTooLong && messages.length > 1 ? " Press New chat to leave out the earlier messages." : "";
      Object.assign(answer, { state: "failed", error: explained(error) + advice });
    }
  }
  onChange();
}
