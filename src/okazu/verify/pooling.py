"""Compare an embedding or reranking model's engine with sentence-transformers."""

import asyncio
import re
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.sections import ModelChecks
from okazu.errors import OkazuError
from okazu.prepare.context import Context, exact_size
from okazu.prepare.job_placement import place_job
from okazu.progress import step
from okazu.runner.pooling import as_requests, pooled
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences
from okazu.store.entries import Entry
from okazu.verify.asking import started
from okazu.verify.limits import default_limits
from okazu.verify.verdicts import Findings

_SENTENCES, _QUERIES, _QUERY_WORDS = 48, 4, 6


def judge_pooler(
    runner: Runner, root: Entry, text: str, declared: ModelChecks, context: Context
) -> Findings:
    """On the text's first sentences, and on the whole of it, which shows how a long one is cut."""
    sentences = [*dict.fromkeys(filter(None, re.split(r"(?<=[.!?。])\s+|\n+", text.strip())))]
    if len(sentences) < _QUERIES:
        raise OkazuError(f"its verify.text has under {_QUERIES} sentences. Give a longer one.")
    [supervisor] = runner.supervisors.values()
    model, found = supervisor.model, Findings()
    texts, queries = [*sentences[:_SENTENCES], text[:100_000]], None
    if model.facts.task == "rerank":
        spread = texts[: -1 : (len(texts) - 1) // _QUERIES][:_QUERIES]
        queries = [" ".join(each.split()[:_QUERY_WORDS]) for each in spread]
    # sentence-transformers uses one GPU, and cannot leave a part of the model on the CPU.
    gpus = place_job(context, "training", exact_size(root), exact_size(root))
    served = asyncio.run(_served(runner, texts, queries))
    if root.model.format == "gguf":
        finding = "not measured: declare the model's own Hub id or folder, and set base to it"
        found.check("divergence", None, finding)
        return found
    expected = context.jobs.run(
        f"Measuring {model.name} under sentence-transformers",
        "poolers.reference",
        fix="Check that sentence-transformers can load the model.",
        tools="training",
        threads=model.options.threads,
        gpus=gpus if len(gpus) == 1 else (),
        folder=root.path,
        trusted=model.options.trust_remote_code,
        length=supervisor.context,
        texts=texts,
        queries=queries,
    )
    usual, reference = default_limits(model.facts.weight_type), np.array(expected)
    if queries:
        name, key, least = "agreement", "min_agreement", usual.min_order
        pairs = np.array(list(combinations(range(len(texts)), 2))).T
        orders = [each[:, pairs[0]] > each[:, pairs[1]] for each in (served, reference)]
        value = float(np.mean(orders[0] == orders[1]))
        finding = f"{value:.2%} of pairs of texts are in sentence-transformers' order"
    else:
        name, key, least = "cosine", "min_cosine", usual.min_cosine
        lengths = np.linalg.norm(served, axis=1) * np.linalg.norm(reference, axis=1)
        value = float(np.min(np.sum(served * reference, axis=1) / lengths))
        finding = f"the lowest of {len(texts)} texts is {value:.5f} to sentence-transformers'"
    least = least if getattr(declared, key) is None else getattr(declared, key)
    fix = f"Use more bits or another engine, or accept it with verify.{key}."
    found.figures[name] = value
    found.check(name, value >= least, f"{finding} (at least {least:g})", fix)
    return found


async def _served(
    runner: Runner, texts: list[str], queries: list[str] | None
) -> NDArray[np.float32]:
    async def ask(query: str | None) -> NDArray[np.float32]:
        model, requests = supervisor.model, as_requests(texts, query, supervisor.context, True)
        sequences = Sequences(supervisor, Route(model.name, "", Behaviour()), requests, owed=True)
        return (await pooled(sequences, model.facts))[0]

    async with started(runner) as supervisor:
        with step(f"Asking {supervisor.model.name} on {supervisor.engine_name}"):
            return np.hstack([await ask(q) for q in queries]).T if queries else await ask(None)
