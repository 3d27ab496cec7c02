"""Each test is in one suite, which the marker `suite` names. Run this file to list the checks."""

TESTS = {
    "quick": "It has no marker, and runs offline with nothing installed.",
    "slow": "It starts BentoML's server or installs a tool, but runs no real engine.",
    "engines": "It runs a real engine or PyTorch. The fixture `entries` says so too.",
}
"""What `scripts/test` runs."""

CHECKS = {
    "main-job": "A 1.7B model is trained, verified and served, on llama.cpp and on vLLM.",
    "images": "Images are built, with their layers, and SkyPilot and OpenLLM read our files.",
    "containers": "An image serves under podman, and Kubernetes and Prometheus take our files.",
    "pythons": "okazu installs and serves under each Python, and all pins resolve.",
    "cuda": "vLLM's CUDA build installs under each Python, and takes our flags.",
    "asan": "Our changes to llama.cpp run under AddressSanitizer, and compile for other CPUs.",
    "gpu": "The main job and the GPU's quantizers run on a real GPU.",
    "families": "Each family runs on llama.cpp and on transformers, and the API on transformers.",
    "vllm": "Each kind of adapter, and the API's slower tests, run on vLLM.",
    "vllm-families": "Each family runs on vLLM.",
    "vision": "Each family reads images, on llama.cpp and on vLLM.",
    "receipts": "SmolVLM learns to read receipts, and is verified and served on both engines.",
    "lm-eval": "lm-evaluation-harness gives the same score through okazu as through PEFT.",
    "ray": "The API's tests, faults and updates run on a Ray cluster.",
    "training": "A real model learns from 200 records, and goes through a month's changes.",
    "verify": "It passes each quantized format, and fails weights that were spoiled on purpose.",
    "stress": "Inputs are large or random, disks fill, and processes are killed.",
    "upgrades": "What earlier releases offered and stored works today.",
}
"""What only a release needs. `scripts/check NAME` runs one."""

if __name__ == "__main__":
    print(*(f"{name:13} {text}" for name, text in CHECKS.items()), sep="\n")
