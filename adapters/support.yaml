# Turns a support message into a JSON ticket. Trained on support.jsonl, which is model-labelled.
base: smollm2
source: ./support
drafts: support.jsonl
verify:
  examples: support-held-out.jsonl
