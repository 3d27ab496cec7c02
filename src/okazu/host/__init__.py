"""This machine: its cores, memory and GPUs, and the child processes that run on it."""
