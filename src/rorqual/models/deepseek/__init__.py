"""The config keys, tensors and model parts that DeepSeek V4 and V4.1 have in common."""
