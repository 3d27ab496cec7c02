"""Declarations in, store entries out: importing, converting, quantizing, training and merging."""
