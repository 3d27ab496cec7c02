"""From what the engine and the reference did to figures, checks and answers side by side."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from okazu.catalog.sections import AdapterChecks, ModelChecks
from okazu.engines.session import Scores
from okazu.errors import OkazuError
from okazu.prepare.provenance import Verdict
from okazu.store.evidence import Check, Sample
from okazu.verify import measures
from okazu.verify.asking import Output
from okazu.verify.confidence import unreviewed
from okazu.verify.limits import Limits
from okazu.verify.observations import Observation
from okazu.verify.questions import SHOWN
from okazu.verify.reference import Measured
from okazu.verify.scores import Score, outcome_of
from okazu.verify.scoring import Answers, are_passes

_LEAST_EFFECT, _MOST_PROSE_LOSS = 1e-4, 2


@dataclass
class Findings:
    figures: dict[str, float] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    failures: list[Sample] | None = None

    def check(self, name: str, passed: bool | None, finding: str, fix: str = "") -> None:
        finding += f". {fix}" if passed is False and fix else ""
        self.checks.append(Check(name=name, passed=passed, finding=finding))


def judge_model(
    seen: Observation, measured: Measured | None, declared: ModelChecks, usual: Limits
) -> Findings:
    """Without `measured`, there is no unquantized model to compare with."""
    found, served = Findings(), _joined(seen.scores)
    tokens = [token for passage in seen.passages for token in passage.tokens[passage.start :]]
    found.figures |= {
        "tokens": len(tokens),
        "perplexity": measures.perplexity(served, tokens),
        "tokens_per_second": seen.tokens_per_second,
    }
    answers = {"served": [answer.text or answer.reasoning for answer in seen.answers]}
    if measured:
        reference = _joined(each[1] for each in measured.scores)
        kl, agreement = measures.kl(reference, served), measures.agreement(reference, served)
        found.figures |= {"kl": kl, "agreement": agreement}
        found.figures["base_perplexity"] = measures.perplexity(reference, tokens)
        most = _declared(declared.max_kl, usual.max_kl)
        least = _declared(declared.min_agreement, usual.min_agreement)
        fix = "Use more bits or better calibration text, or accept it with verify."
        finding = f"KL {kl:.4f} from the unquantized model (at most {most:g})"
        found.check("divergence", kl <= most, finding, fix + "max_kl.")
        finding = f"the same top token at {agreement:.1%} of steps (at least {least:.0%})"
        found.check("agreement", agreement >= least, finding, fix + "min_agreement.")
        answers["unquantized"] = measured.answers
    else:
        finding = "not measured: declare the unquantized model, and set base to it"
        found.check("divergence", None, finding)
    _check_engine(found, seen)
    _check_picture(found, seen, measured, _declared(declared.max_kl, usual.max_kl))
    found.samples = _samples(seen, answers)
    return found


def judge_adapter(
    seen: Observation,
    measured: Measured | None,
    declared: AdapterChecks,
    usual: Limits,
    recorded: tuple[Verdict, str],
) -> Findings:
    """Without `measured`, it is a GGUF adapter, which PEFT cannot load."""
    found, served, base = Findings(), _joined(seen.scores), _joined(seen.base_scores)
    if base:  # It has no head to compare one with.
        pairs = ((each.scores, each.base_scores) for each in (seen, seen.picture) if each)
        effect = found.figures["effect"] = max(measures.kl(*map(_joined, pair)) for pair in pairs)
        fix = "It changes nothing: check that its weights were trained and saved."
        found.check("effect", effect >= _LEAST_EFFECT, f"KL {effect:.4f} from the base alone", fix)
    answers = {"served": [answer.text or answer.reasoning for answer in seen.answers]}
    if measured:
        reference = {s: _joined(each[s] for each in measured.scores) for s in measured.scores[0]}
        if base:
            scaled = {s: scores for s, scores in reference.items() if s != measures.NO_ENCODER}
            _check_scale(found, measures.served_scale(served, base, scaled))
        kl = found.figures["kl"] = measures.kl(reference[1], served)
        found.figures["agreement"] = measures.agreement(reference[1], served)
        most = _declared(declared.max_kl, usual.max_kl)
        fix = "Serve it on a variant with more bits, or accept it with verify.max_kl."
        found.check("divergence", kl <= most, f"KL {kl:.4f} from PEFT (at most {most:g})", fix)
        _check_picture(found, seen, measured, most)
        _check_encoder(found, seen.picture or seen, measured.picture or measured)
        labels = [] if base else list(seen.answers[0].probabilities)
        answers["PEFT"] = [labels[int(each)] if labels else each for each in measured.answers]
    else:
        found.check("divergence", None, "not measured: PEFT cannot load a GGUF adapter")
    _check_engine(found, seen)
    verdict, finding = recorded
    passed = None if verdict == "unknown" or not declared.check_base else verdict == "same"
    found.check("base", passed, finding, "Set base to that model, or verify.check_base to false.")
    _check_examples(found, seen, declared)
    if base:
        answers["base"] = [answer.text or answer.reasoning for answer in seen.base_answers]
    found.samples = _samples(seen, answers)
    return found


def _check_scale(found: Findings, scale: float) -> None:
    found.figures["scale"] = scale
    finding = "as strong as under PEFT" if scale == 1 else f"about {scale:g} times PEFT's effect"
    found.check("scale", scale == 1, finding, "Try another engine, and check engine_args.")


def _check_picture(
    found: Findings, seen: Observation, measured: Measured | None, most: float
) -> None:
    if not seen.picture or not measured or not measured.picture:
        return
    reference = _joined(each[1] for each in measured.picture.scores)
    kl = found.figures["image_kl"] = measures.kl(reference, _joined(seen.picture.scores))
    odd = _misreading(seen.picture.answers[0], seen.picture.prompts[0])
    finding = odd or f"KL {kl:.4f} from transformers on a built-in picture (at most {most:g})"
    fix = "Use more bits or another engine, or accept it with verify.max_kl."
    found.check("images", not odd and kl <= most, finding, fix)


def _check_encoder(found: Findings, seen: Observation, measured: Measured) -> None:
    if not seen.adapts_encoder:
        return
    whole, text_alone = (
        _joined(each[s] for each in measured.scores) for s in (1, measures.NO_ENCODER)
    )
    has_it = measures.has_encoder_lora(_joined(seen.scores), whole, text_alone)
    finding = {
        True: "its LoRA on the image encoder is applied",
        False: "it answers as PEFT does without its LoRA on the image encoder",
        None: "its LoRA on the image encoder changes too little to be told from rounding",
    }[has_it]
    found.check("encoder", has_it, finding, "Try another engine, and check engine_args.")


def _check_engine(found: Findings, seen: Observation) -> None:
    if any(max(step.values()) == measures.IMPOSSIBLE for step in _joined(seen.scores)):
        found.check("numbers", False, "it gives NaN", "Try another dtype, or quantize it again.")
    odd = list(filter(None, map(_misreading, seen.answers, seen.prompts)))
    finding = odd[0] if odd else "the same tokens as under transformers"
    found.check("prompts", not odd, finding, "Set chat_template, or try another engine.")


def _misreading(answer: Output, expected: Sequence[int]) -> str | None:
    if answer.prompt_tokens != len(expected):
        counts = answer.prompt_tokens, len(expected)
        return "the engine reads {} tokens where transformers reads {}".format(*counts)
    for place, (read, token) in enumerate(zip_longest(answer.prompt, expected), 1):
        if read != token:
            return f"at place {place}, the engine reads token {read} and transformers reads {token}"
    return None


def _check_examples(found: Findings, seen: Observation, declared: AdapterChecks) -> None:
    if not declared.examples:
        found.check("examples", None, "none is declared in verify.examples")
        if seen.prose:
            _check_language(found, *seen.prose)
        return
    scoring, found.figures["examples"] = seen.scoring, len(seen.questions)
    base, own = (
        Answers("", [each.text for each in answers], losses)
        for answers, losses in zip((seen.base_answers, seen.answers), seen.losses, strict=True)
    )
    [name, *_] = scoring.measures
    if name != "judge" and are_passes(right := scoring.values(name, seen.questions, own)):
        _check_passes(found, seen, list(map(bool, right)), declared)
    elif not base.texts:
        raise OkazuError("a head's answers pass or fail. Set verify.match to exact.")
    else:
        _check_gain(found, [each.score for each in scoring.measure(seen.questions, base, own)])


def _check_language(found: Findings, base: float, own: float) -> None:
    """A fine-tune hardly changes this. Weights that are damaged or random wreck it."""
    finding = f"a loss of {own:.2f} on ordinary prose, against {base:.2f} for the base"
    fix = "Its answers may be gibberish. If they are as you want them, declare verify.examples."
    found.check("language", own <= _MOST_PROSE_LOSS * base, finding, fix)


def _check_gain(found: Findings, scores: Sequence[Score]) -> None:
    """No rate is known that free text should reach, but a fine-tune should beat its base."""
    for each in scores:
        found.figures |= {f"base_{each.name}": each.means[0], each.name: each.means[1]}
    finding = "; ".join(
        "{0} {2}, against {1} for the base ({4})".format(each.name, *each.cells) for each in scores
    )
    outcome, cause = outcome_of(scores)
    # With too few examples for an interval, the scores themselves must do.
    if outcome == "unclear" and math.isfinite(scores[0].low):
        found.check("examples", None, f"{finding}, but {cause}")
    else:
        is_ahead = outcome != "worse" and any(each.sign * each.difference > 0 for each in scores)
        found.check("examples", is_ahead, finding, "It does no better than the base on them.")


def _check_passes(
    found: Findings, seen: Observation, right: Sequence[bool], declared: AdapterChecks
) -> None:
    pairs = list(zip(seen.questions, seen.answers, strict=True))
    wrong = [pair for pair, is_right in zip(pairs, right, strict=True) if not is_right]
    if sure := [each.probability for each in seen.answers if each.probability is not None]:
        found.figures |= unreviewed(list(zip(sure, right, strict=True)))
    found.failures = [
        Sample(prompt=q.messages[-1].text, answers={"expected": q.expected or "", "served": a.text})
        for q, a in wrong
    ]
    count = len(seen.questions)
    rate = found.figures["pass_rate"] = (count - len(wrong)) / count
    finding = f"{count - len(wrong)} of {count} pass (at least {declared.min_pass_rate:.0%})"
    fix = f"The first that fails is {wrong[0][0].place}." if wrong else ""
    if seen.scoring.is_default and len(wrong) == count and not seen.answers[0].probabilities:
        fix += " If an answer need not be word for word, set verify.match to loss or overlap."
    found.check("examples", rate >= declared.min_pass_rate, finding, fix)


def _samples(seen: Observation, answers: dict[str, list[str]]) -> list[Sample]:
    return [
        Sample(
            prompt=question.messages[-1].text,
            answers=({"expected": question.expected} if question.expected else {})
            | {who: texts[index] for who, texts in answers.items()},
        )
        for index, question in enumerate(seen.questions[:SHOWN])
    ]


def _joined(passages: Iterable[Sequence[dict[int, float]]]) -> Scores:
    return [step for scores in passages for step in scores]


def _declared(value: float | None, usual: float) -> float:
    return usual if value is None else value
