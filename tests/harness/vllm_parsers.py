"""Have vLLM's parsers read the tool call that each chat template writes: `vllm_parsers.py MODEL`.

Standard input has {name: [template, tool parser, reasoning parser]}.
"""

import json
import re
import sys

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now.", "parameters": PLACE},
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
ASK = {"role": "user", "content": "Weather?"}
MARKS = r"</?think>|</?(?:minimax:)?tool_call>|<[|\uff5c][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]+\]"


def calls_read(template, tool_parser, reasoning_parser):
    names = {"tool_parser_name": tool_parser, "reasoning_parser_name": reasoning_parser}
    kind = ParserManager.get_parser(**names, enable_auto_tools=True)
    if tool_parser == "openai":
        return "registered"
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], eos_token="<|im_end|>")
    tokenizer.add_tokens(
        sorted({*re.findall(MARKS, template), "<think>", "</think>", "<|python_tag|>"})
    )
    quiet = {"enable_thinking": False, "thinking": False}
    options = {"chat_template": template, "tools": TOOLS, "tokenize": False, **quiet}
    # Kimi's ids hold the function's name.
    call = CALL | ({"id": "functions.weather:0"} if tool_parser == "kimi_k2" else {})
    content = None if tool_parser == "deepseek_v3" else ""
    answer = {"role": "assistant", "content": content, "tool_calls": [call]}
    text = tokenizer.apply_chat_template([ASK, answer], **options).rpartition("Weather?")[2]
    if tool_parser == "llama3_json":  # It has no mark, so its parser takes only the call itself.
        text = text[text.index("{") : text.rindex("}") + 1]
    request = ChatCompletionRequest(model="m", messages=[ASK], tools=TOOLS, tool_choice="auto")
    parser = kind(tokenizer, request.tools, chat_template_kwargs=quiet)
    text = text.removesuffix("<|im_end|>")
    if reasoning_parser == "deepseek_r1":
        text = f"</think>{text}"
    _, _, calls = parser.parse(text, request, enable_auto_tools=True)
    return [[each.name, json.loads(each.arguments)] for each in calls or ()]


found = {}
for name, case in json.load(sys.stdin).items():
    try:
        found[name] = calls_read(*case)
    except Exception as error:
        found[name] = repr(error)
print(json.dumps(found))
