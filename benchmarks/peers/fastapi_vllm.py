"""The usual FastAPI wrapper around a blocking `LLM.generate`: `SCRIPT PORT MODEL ADAPTERS`."""

import json
import sys

import uvicorn
from fastapi import FastAPI, Response
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

app = FastAPI()


@app.get("/health")
async def health():
    return {}


@app.post("/v1/completions")
async def complete(body: dict):
    sampling = SamplingParams(max_tokens=body["max_tokens"], temperature=0, ignore_eos=True)
    [reply] = llm.generate(
        body["prompt"], sampling, lora_request=loras[body["model"]], use_tqdm=False
    )
    [answer] = reply.outputs
    usage = {
        "prompt_tokens": len(reply.prompt_token_ids),
        "completion_tokens": len(answer.token_ids),
    }
    chunk = {"choices": [{"text": answer.text, "finish_reason": "length"}], "usage": usage}
    return Response(f"data: {json.dumps(chunk)}\n\n")


if __name__ == "__main__":
    port, model, adapters = sys.argv[1:]
    paths = enumerate(json.loads(adapters).items(), 1)
    loras = {name: LoRARequest(name, number, path) for number, (name, path) in paths}
    llm = LLM(model, enable_lora=True, enforce_eager=True)
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)
