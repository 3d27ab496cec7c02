base: smollm2
quantize: q8_0
