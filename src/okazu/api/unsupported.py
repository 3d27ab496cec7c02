"""Fields of other servers that would change an answer. A route that cannot honour one refuses it.

They are those of OpenAI's and Anthropic's clients, and of vLLM's and llama-server's sources. Each
has the value at which it changes nothing. False stands for any empty value, and None for no value.
"""

from collections.abc import Mapping


def _off(*names: str) -> dict[str, object]:
    return dict.fromkeys(names, False)


SPELLINGS = (
    (
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
        *("max_tokens_to_sample", "max_length", "n_predict"),
    ),
    ("stop", "stop_sequences"),
    ("repetition_penalty", "repeat_penalty"),
    ("model", "adapter_name", "adapter", "adapter_id", "lora", "lora_request"),
    ("response_format", "json_schema", "output_config", "text", "output_format", "guided_json"),
    ("reasoning_effort", "reasoning", "thinking", "enable_thinking"),
    ("system", "instructions", "system_prompt"),
    ("messages", "input", "prompt"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
    ("logprobs", "n_probs"),
)
"""The names that one setting has in different dialects."""

PROMPT: Mapping[str, object] = {
    **_off("chat_template", "chat_template_kwargs", "documents", "prompt_embeds", "suffix"),
    **_off("continue_final_message", "truncation_side", "image_data"),
    **{"add_generation_prompt": True, "add_special_tokens": None, "truncate_prompt_tokens": -1},
}
"""What changes the tokens that a model reads."""

GENERATION: Mapping[str, object] = {
    **PROMPT,
    # What only some of okazu's routes take.
    **_off(*(name for names in SPELLINGS for name in names)),
    **_off("echo", "ignore_eos", "logit_bias", "min_p", "stop_token_ids", "stream", "top_k"),
    **_off("frequency_penalty", "presence_penalty", "top_logprobs", "use_beam_search"),
    **dict.fromkeys(("best_of", "length_penalty", "n", "temperature", "top_p"), 1),
    **{"repetition_penalty": 1, "repeat_penalty": 1, "n_predict": -1, "seed": -1},
    **{"enable_thinking": None, "reasoning": None, "thinking": None, "parallel_tool_calls": True},
    # Settings that a client has wrapped in an object, where they belong at the top.
    **_off("extra_body", "generation_config", "llm_config", "options", "parameters"),
    **_off("sampling_params"),
    # OpenAI's
    **_off("audio", "background", "conversation", "moderation", "previous_response_id"),
    **{"modalities": ["text"], "web_search_options": None},
    # Anthropic's
    **{"compaction": None, "thread": None},
    # vLLM's
    **_off("allowed_token_ids", "bad_words", "early_stopping", "include_stop_str_in_output"),
    **_off("guided_choice", "guided_grammar", "guided_regex", "structured_outputs"),
    **_off("logits_processors", "logprob_token_ids", "min_tokens", "previous_input_messages"),
    **_off("prompt_logprobs", "repetition_detection", "vllm_xargs", "watermarking"),
    **_off("return_prompt_text", "return_token_ids", "return_token_offsets"),
    **_off("return_tokens_as_token_ids"),
    **dict.fromkeys(("detokenize", "include_reasoning", "skip_special_tokens"), True),
    **{"spaces_between_special_tokens": True, "thinking_token_budget": -1},
    # llama-server's
    **_off("dry_multiplier", "dynatemp_range", "grammar", "min_keep", "mirostat", "n_indent"),
    **_off("post_sampling_probs", "response_fields", "return_tokens", "samplers"),
    **_off("generation_prompt", "xtc_probability"),
    **dict.fromkeys(("adaptive_target", "t_max_predict_ms", "top_n_sigma"), -1),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), -1),
    **{"n_cmpl": 1, "tfs_z": 1, "typical_p": 1, "repeat_last_n": 64, "reasoning_format": "auto"},
    # Those of transformers, which OpenLLM's client sends with every request.
    **_off("bad_words_ids", "begin_suppress_tokens", "force_words_ids", "suppress_tokens"),
    **_off("diversity_penalty", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"),
    **_off("encoder_no_repeat_ngram_size", "no_repeat_ngram_size", "penalty_alpha"),
    **_off("exponential_decay_length_penalty", "forced_decoder_ids", "max_time", "sequence_bias"),
    **_off("output_attentions", "output_hidden_states", "output_scores"),
    **_off("remove_invalid_values", "renormalize_logits"),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "num_beams"), 1),
    **{"num_return_sequences": 1, "do_sample": True},
}

POOLING: Mapping[str, object] = {
    **_off("adapter_name", "lora", "chat_template_kwargs", "input_type", "instruction", "messages"),
    **_off("max_tokens_per_doc", "max_tokens_per_query", "output_dimension", "truncation_side"),
    **dict.fromkeys(("add_special_tokens", "normalize", "use_activation"), True),
    **{"embed_dtype": "float32", "endianness": "native", "embd_normalize": 2},
}
