"""One module a quantizer. Each makes a variant's entry from its unquantized model's."""
