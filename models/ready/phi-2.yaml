# Not run by okazu's tests, which cover its architecture with a tiny model. To use it, move this
# file up into models/. It has no chat template: use /v1/completions, or set chat_template.
source: microsoft/phi-2
# quantize: q8_0    # for a CPU
