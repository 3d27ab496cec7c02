"""Serve a model with transformers and PEFT, a sequence at a time: `transformers_server.py PLAN`.

It runs as a script in an environment of its own, and speaks as much of OpenAI's streaming protocol
as `wire.py` reads.
"""

import asyncio
import copy
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from aiohttp import web
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from tokenizers.decoders import DecodeStream

Json = dict[str, Any]


def _twin(model: Any, own: list[Any]) -> Any:
    """Another tree over the same layers, and so the same weights, but for its `own`.

    With a tree to itself, an adapter acts as it does alone. In one tree, some kinds clash.
    """
    layers = {id(each): each for each in model.modules() if not any(True for _ in each.children())}
    tensors = {id(each): each for each in (*model.parameters(), *model.buffers())}
    copied = {id(each) for layer in own for each in (layer, *layer.parameters())}
    return copy.deepcopy(model, {k: v for k, v in (layers | tensors).items() if k not in copied})


def _adapted(base: Any, adapter: Json) -> Any:
    """A head is kept beside a model that could generate."""
    size, config = adapter["vocab_size"], LoraConfig.from_pretrained(adapter["path"])
    ends = [base.get_input_embeddings(), base.get_output_embeddings()] if size else []
    model = _twin(base, ends)
    if size and size != (known := len(ends[0].weight)):
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[known:] = 0
    if adapter["is_head"]:
        saved = [name for name in config.modules_to_save or () if name != "score"]
        config.task_type, config.modules_to_save = "CAUSAL_LM", saved or None
    return PeftModel.from_pretrained(model, adapter["path"], config=config).eval()


def _head(folder: str) -> Any:
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    return tensors["base_model.model.score.weight"].float()


class Loaded:
    def __init__(self, plan: Json) -> None:
        self.plan = plan
        place = {"pretrained_model_name_or_path": plan["weights"]}
        place["trust_remote_code"] = plan["trust_remote_code"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(**place)
        config = transformers.AutoConfig.from_pretrained(**place)
        kind = "AutoModelForSeq2SeqLM" if plan["encoder_decoder"] else "AutoModelForCausalLM"
        if (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            and not plan["encoder_decoder"]
        ):
            kind = "AutoModelForImageTextToText"
        options = {"dtype": plan["dtype"], "device_map": plan["device"]}
        model = getattr(transformers, kind).from_pretrained(**place, **options)
        # A model's own beams or forced tokens would act behind the request's back.
        own = model.generation_config
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        self.ends = {*ends, self.tokenizer.eos_token_id} - {None}
        model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=own.decoder_start_token_id, pad_token_id=0
        )
        self.base = model.eval()
        # compressed-tensors unpacks on first use, which must come before the twins. NF4 must wait:
        # on a CPU its first use repacks it, and loading an adapter then turns it to noise.
        if not getattr(model, "is_loaded_in_4bit", False):
            with torch.no_grad():
                model(input_ids=self.tensor([0, 0]), labels=self.tensor([0, 0]))
        adapters = dict(enumerate(plan["adapters"]))
        self._adapted = [_adapted(model, each) for each in adapters.values()]
        self._heads = {i: _head(each["path"]) for i, each in adapters.items() if each["is_head"]}
        self.tokenizers = {
            index: transformers.AutoTokenizer.from_pretrained(each["path"])
            for index, each in adapters.items()
            if each["added"]
        }
        self._read: tuple[str, Any] = "", None

    def model(self, adapter: int | None) -> Any:
        return self.base if adapter is None else self._adapted[adapter]

    def prompt(self, body: Json) -> list[int]:
        given = body["prompt"]
        return list(self.tokenizer.encode(given) if isinstance(given, str) else given)

    def tokenize(self, body: Json) -> list[int]:
        return list(
            self.tokenizer.encode(body["text"], add_special_tokens=body.get("opened", False))
        )

    def detokenize(self, body: Json) -> str:
        return str(self.tokenizer.decode(body["tokens"]))

    def tensor(self, tokens: list[int]) -> Any:
        return torch.tensor([tokens], device=self.base.device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def score(self, body: Json) -> list[Json]:
        tokens, start = body["tokens"], body["start"]
        model = self.model(body["adapter"])
        if self.plan["encoder_decoder"]:
            inputs, labels = self.tensor(tokens[:start]), self.tensor(tokens[start:])
            logits = model(input_ids=inputs, labels=labels).logits[0]
        else:
            logits = model(input_ids=self.tensor(tokens)).logits[0, start - 1 : -1]
        rows = zip(logits.float().log_softmax(-1), tokens[start:], strict=True)
        return [
            {i: float(row[i]) for i in [*row.topk(body["top"]).indices.tolist(), token]}
            for row, token in rows
        ]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def next(self, body: Json) -> list[str]:
        """As texts, since JSON has no NaN. The calls of one `reading` share the prompt's cache."""
        model, prompt, begun = self.model(body["adapter"]), body["prompt"], body["begun"]
        if (head := self._heads.get(body["adapter"])) is not None:
            states = model(input_ids=self.tensor(prompt), output_hidden_states=True).hidden_states
            logits = head @ states[-1][0, -1].float().cpu()
        elif self.plan["encoder_decoder"]:
            labels = self.tensor([*begun, 0])
            logits = model(input_ids=self.tensor(prompt), labels=labels).logits[0, -1]
        elif len(prompt) == 1 or getattr(_config(model), "alora_invocation_tokens", None):
            logits = model(input_ids=self.tensor(prompt + begun)).logits[0, -1]
        else:
            if self._read[0] != body["reading"]:
                self._read = body["reading"], model(self.tensor(prompt[:-1])).past_key_values
            cache, rest = copy.deepcopy(self._read[1]), self.tensor(prompt[-1:] + begun)
            logits = model(input_ids=rest, past_key_values=cache).logits[0, -1]
        return list(map(str, logits.float().log_softmax(-1)[body["ids"]].tolist()))


def _roles(tokenizer: Any) -> list[str]:
    return [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]


def _config(model: Any) -> Any:
    return model.active_peft_config if isinstance(model, PeftModel) else None


class Generation:
    """One sequence. `generate` calls `adjust` before it draws each token, and `take` after."""

    def __init__(self, loaded: Loaded, body: Json, prompt: list[int]) -> None:
        self._loaded, self._body, self._prompt = loaded, body, prompt
        self._before = [] if loaded.plan["encoder_decoder"] else prompt
        self._decoder = DecodeStream(self._before, skip_special_tokens=True)
        self._reason = "length"
        self._tokens: list[int] = []
        self._raw: Any = None
        self._ends = set(body.get("stop_token_ids", ()))
        self._ends |= set() if body.get("ignore_eos") else loaded.ends
        self._tokenizer = loaded.tokenizers.get(adapter := body["adapter"], loaded.tokenizer)
        added, kept = self._tokenizer.added_tokens_decoder.items(), body.get("kept_tokens", [])
        if adapter is not None and adapter in loaded.tokenizers:
            kept += set(loaded.plan["adapters"][adapter]["added"]) - set(_roles(self._tokenizer))
        self._kept = {i: t.content for i, t in added if t.special and t.content in kept}
        self._forced: list[int] | None = None
        self.cancelled = threading.Event()

    def run(self, send: Callable[[Json], object]) -> None:
        body, loaded, self._send = self._body, self._loaded, send
        room = loaded.plan["context"] - len(self._before)
        drawing = {name: body[name] for name in ("temperature", "top_p", "top_k", "min_p")}
        if "seed" in body:
            torch.manual_seed(body["seed"])
        else:
            torch.seed()
        inputs = loaded.tensor(self._prompt)
        loaded.model(body["adapter"]).generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(body.get("max_tokens", room), room),
            logits_processor=transformers.LogitsProcessorList([self.adjust]),
            stopping_criteria=transformers.StoppingCriteriaList([self.take]),
            **drawing | {"do_sample": True} if body["temperature"] > 1e-5 else {},
        )
        last: Json = {"text": "", "finish_reason": self._reason}
        self._report(last | {"prompt_token_ids": self._prompt})

    def _report(self, choice: Json) -> None:
        if not self._body["return_token_ids"]:
            choice = {key: value for key, value in choice.items() if "token_ids" not in key}
        usage = {"prompt_tokens": len(self._prompt), "completion_tokens": len(self._tokens)}
        self._send({"choices": [choice], "usage": usage})

    def adjust(self, so_far: Any, scores: Any) -> Any:
        body = self._body
        if "logprobs" in body:
            self._raw = scores[0].log_softmax(-1)
        for token, bias in body.get("logit_bias", {}).items():
            scores[0, int(token)] += bias
        if (penalty := float(body["repetition_penalty"])) != 1:
            scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(so_far, scores)
        if self._tokens and (body.get("frequency_penalty") or body.get("presence_penalty")):
            seen, counts = self._loaded.tensor(self._tokens).unique(return_counts=True)
            scores[0, seen] -= counts * body.get("frequency_penalty", 0)
            scores[0, seen] -= body.get("presence_penalty", 0)
        if forced := self._end_of_reasoning():
            scores[0], scores[0, forced[0]] = -torch.inf, 0
            del forced[0]
        return scores

    def _end_of_reasoning(self) -> list[int]:
        """The tokens that are still to be forced, once the reasoning has had its share."""
        if self._forced is None and "thought" in self._body:
            opens, closes, most = self._body["thought"]
            if len(self._tokens) >= most:
                text = self._tokenizer.decode(self._prompt[-8:] + self._tokens)
                if text.rfind(opens) > text.rfind(closes):
                    self._forced = self._loaded.tokenize({"text": closes})
                elif len(self._tokens) > 8:
                    self._forced = []
        return self._forced or []

    def take(self, so_far: Any, *_: object, **__: object) -> Any:
        token, text = int(so_far[0, -1]), ""
        self._tokens.append(token)
        if token in self._ends:
            self._reason = "stop"
        elif token in self._kept:
            text = self._kept[token]
        else:
            text = self._decoder.step(self._tokenizer.backend_tokenizer, token) or ""
        self._report({"text": text, "logprobs": self._logprobs(token), "token_ids": [token]})
        return torch.tensor([self._reason == "stop" or self.cancelled.is_set()]).to(so_far.device)

    def _logprobs(self, token: int) -> Json | None:
        def entry(index: int) -> Json:
            text, logprob = self._tokenizer.decode([index]), float(self._raw[index])
            return {"token": text, "logprob": max(logprob, -9999), "bytes": list(text.encode())}

        if self._raw is None:
            return None
        likeliest = self._raw.topk(self._body["logprobs"]).indices.tolist()
        return {"content": [entry(token) | {"top_logprobs": list(map(entry, likeliest))}]}


def application(loaded: Loaded) -> web.Application:
    worker = ThreadPoolExecutor(1)

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def call(request: web.Request) -> web.Response:
        name, body = request.match_info["method"], await request.json()
        if name in ("score", "next"):
            job = worker.submit(getattr(loaded, name), body)
            return web.json_response(await asyncio.wrap_future(job))
        # Not on the worker, which may be busy with the answer that these are for.
        return web.json_response(getattr(loaded, name)(body))

    async def complete(request: web.Request) -> web.StreamResponse:
        prompt = loaded.prompt(body := await request.json())
        loop, answer = asyncio.get_running_loop(), Generation(loaded, body, prompt)
        chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        job = loop.run_in_executor(
            worker, answer.run, lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk)
        )
        job.add_done_callback(lambda _: chunks.put_nowait(None))
        reply = web.StreamResponse()
        try:
            with suppress(ConnectionError):
                await reply.prepare(request)
                while chunk := await chunks.get():
                    await reply.write(f"data: {json.dumps(chunk)}\n\n".encode())
                if failure := job.exception():
                    await reply.write(f"data: {json.dumps({'error': repr(failure)})}\n\n".encode())
        finally:
            answer.cancelled.set()
        return reply

    app = web.Application(client_max_size=2**26)
    routes = [
        web.get("/health", health),
        web.post("/v1/completions", complete),
        web.post("/{method:score|next|tokenize|detokenize}", call),
    ]
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_bytes())
    os.chdir(Path(plan["socket"]).parent)  # GPTQModel writes logs wherever it stands.
    torch.set_num_threads(plan["threads"])
    web.run_app(application(Loaded(plan)), path=plan["socket"], handler_cancellation=True)
