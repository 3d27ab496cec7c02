"""Print LoraConfig's options, and those that okazu knows: `torch_options.py PREPARE_FOLDER`."""

import importlib
import json
import sys
from dataclasses import fields

from peft import LoraConfig

sys.path.append(sys.argv[1])
known = importlib.import_module("jobs.lora_config")
groups = (known.FOLLOWED, known.HARMLESS, known.BEYOND_PLAIN, known.MERGE_ONLY, known.REFUSED)
print(json.dumps([[f.name for f in fields(LoraConfig)], [o for group in groups for o in group]]))
