"""Everything that okazu knows of format version 1, which is migrated as it is read.

No file is rewritten for it but the lock. Manifests, keys, a Bento's contents and captures have not
changed. A version 1 file names weights by their tag, and at most by the digest of their manifest.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from okazu.bentoml_internals import model_store_folder
from okazu.store.digests import digest_of

Values = dict[str, Any]
SERVING = "serving"
"""The folder of shared storage in which every project's decisions lay together."""
_PROJECT, _PATCHES = "v1", "e3c64ed60a"
_ENCODERS = re.compile(r"(?i).*(bert(a?Model)?|ForSequenceClassification)")
_SET_ASIDE = re.compile(
    r"it sets target_parameters|it ends .*, which the base does not stop at"
    r"|it adds tokens, such as .*|it has a vocabulary of another size"
    r"|it changes the base's own (.*embed_tokens|lm_head)\.weight"
    r"|its init_lora_weights, (pissa|olora), changes the base's weights"
)


def upgraded(kind: str, values: Values) -> Values:
    """`kind` is the name of the document's class."""
    upgrade = {"Lock": _lock, "Decision": _decision}.get(kind)
    return upgrade(values) if upgrade else values


def _lock(old: Values) -> Values:
    digests, models = old.get("pushed") or {}, {}
    for name, model in old["models"].items():
        tags = {"weights": model.pop("tag"), "served": model["served"], "root": model["root"]}
        models[name] = model | {key: _ref(tag, digests) for key, tag in tags.items()}
        models[name]["adapters"] = {k: _release(v, digests) for k, v in model["adapters"].items()}
        models[name]["evidence"] = _proof(model.get("evidence"))
    evidence = [_ref(tag, digests) for tag in digests if ".proof:" in tag]
    return {"project": _PROJECT, "models": models, "commits": old["commits"], "evidence": evidence}


def _decision(old: Values) -> Values:
    releases: dict[str, Values] = {}
    for offer in old["offers"]:
        release = _release(offer["adapter"], old["manifests"])
        releases.setdefault(offer["engine"], {})[offer["model"]] = release
    # It won over the project then. So it comes after that history, and before all that is new.
    return {"time": 1, "root": old["root"], "releases": releases, "gone": old["gone"]}


def _release(old: Values, digests: Mapping[str, str]) -> Values:
    def version(adapter: Values) -> Values:
        return {key: adapter.get(key) for key in ("chat_template", "behaviour")} | {
            "id": adapter["tag"].partition(":")[2],
            "number": adapter.get("number", 1) or None,
            "weights": _ref(adapter["tag"], digests),
            "served": _ref(adapter["served"], digests),
            "evidence": _proof(adapter.get("evidence")),
        }

    release = {"stable": version(old), "others": (others := list[Values]())}
    for adapter in old.get("others") or ():
        if adapter.get("share"):
            release |= {"canary": version(adapter), "share": adapter["share"]}
        else:
            others.append(version(adapter))
    return release


def _ref(tag: str, digests: Mapping[str, str]) -> Values:
    return {"tag": tag, "digest": digests.get(tag)}


def _proof(link: Values | None) -> Values | None:
    """A link held only the tag, so the checks come from the store."""
    if link:
        with suppress(OSError):
            file = model_store_folder().joinpath(*link["tag"].split(":"), "evidence.json")
            found = json.loads(file.read_bytes())
            return link | {"engine": found["engine"], "checks": found["checks"]}
    return None


def history_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.json"


def events(old: Values) -> Iterator[Values]:
    """Of the one file that held an adapter's history. Their times only keep them in order."""
    made, found, stable = dict[int, Values](), list[Values](), None
    for version in old["versions"]:
        tag, scores = version.pop("tag"), version.pop("scores")
        version |= {"id": tag.partition(":")[2], "weights": {"tag": tag}}
        made[version["number"]] = {"kind": "made", "version": version}
        found += made[version["number"]], {"kind": "scored", "id": version["id"], "scores": scores}
    # Its first promotion was of what had been served until then.
    found += [made[promotion["number"]] for promotion in old["promotions"][:1]]
    for promotion in old["promotions"]:
        chosen, share = made[promotion["number"]]["version"]["id"], promotion.get("share")
        stable = stable if share else chosen
        traffic = {"stable": stable, "canary": share and chosen, "share": share}
        found.append({"kind": "promoted", "traffic": traffic})
    found.append(made[old["newest"]])
    return ({"time": index * 1e-5, "what": what} for index, what in enumerate(found))


def project_id(folder: Path) -> str | None:
    """From its histories, so that two clones of one commit come to the same."""
    files = sorted(filter(Path.is_file, folder.glob("*.json")))
    words = [file.read_text("utf-8", "replace").split() for file in files]
    return f"{_PROJECT}-{digest_of(words)[:16]}" if files else None


def follows_unscoped(project: str) -> bool:
    return project.partition("-")[0] == _PROJECT


def copy_notes(followed: Path, mirror: Path) -> None:
    """What a server last took from shared storage goes to that storage's mirror."""
    with suppress(OSError):
        if (notes := followed / SERVING / mirror.name).is_dir():
            shutil.copytree(notes, mirror / SERVING, dirs_exist_ok=True)


def evidence_recipe(recipe: Mapping[str, str], manifest: Path) -> dict[str, str]:
    """It named no project, digests or time, and came from the patches of that release.

    A copy has a new date, so the file's date only orders it among its own kind, before all others.
    """
    return {"time": str(manifest.stat().st_mtime / 1e10), "patches": _PATCHES, **recipe}


def is_misread(manifest: Values) -> bool:
    """Whether to import it again: the first release took every model for one that generates, and
    both earlier ones set some adapters aside for a merge.
    """
    if "again" in manifest["recipe"]:
        return False
    if model := manifest["model"]:
        return not model["pooler"] and bool(_ENCODERS.fullmatch(model["architecture"]))
    return bool(_SET_ASIDE.fullmatch(manifest["adapter"]["merge_only"] or ""))
