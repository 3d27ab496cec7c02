# Not run by okazu's tests, which cover its architecture with a smaller model. To use it, move this
# file up into models/. It is gated: accept its terms on the Hub, and set HF_TOKEN.
source: meta-llama/Llama-3.2-3B-Instruct
# quantize: q8_0    # for a CPU
