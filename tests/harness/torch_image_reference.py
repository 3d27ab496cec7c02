"""Answer chats with images under PEFT, in float32: `torch_image_reference.py MODEL`.

Standard input has [adapter's folder or null, messages] pairs, with each image's `path`. For each,
it prints the prompt's length, and the five highest log-probabilities at each of four greedy steps.
"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

base, answers = sys.argv[1], []
processor = AutoProcessor.from_pretrained(base)
for adapter, messages in json.load(sys.stdin):
    own = adapter if adapter and Path(adapter, "preprocessor_config.json").exists() else base
    processor.image_processor = AutoImageProcessor.from_pretrained(own, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
    options = {"output_logits": True, "return_dict_in_generate": True}
    steps = model.eval().generate(**inputs, do_sample=False, max_new_tokens=4, **options).logits
    tops = [step[0].log_softmax(-1).topk(5).values.tolist() for step in steps]
    answers.append({"prompt_tokens": inputs["input_ids"].shape[1], "logprobs": tops})
print(json.dumps(answers))
