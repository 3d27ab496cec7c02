base: smollm2
quantize: q4_0
