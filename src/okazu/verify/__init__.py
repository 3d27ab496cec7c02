"""Prove a variant or an adapter: ask its engine, ask transformers and PEFT, and compare."""
