"""Where weights come from: the Hub, folders and GGUF files, in the layouts of trainers."""
