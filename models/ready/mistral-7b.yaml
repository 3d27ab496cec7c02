# Not run by okazu's tests, which cover its architecture with a tiny model. To use it, move this
# file up into models/.
source: mistralai/Mistral-7B-Instruct-v0.3
# quantize: q4_k_m    # for a CPU
