# Turns a schedule in English into a cron line. Trained on cron.jsonl, which is model-labelled.
base: smollm2
source: ./cron
drafts: cron.jsonl
verify:
  examples: cron-held-out.jsonl
