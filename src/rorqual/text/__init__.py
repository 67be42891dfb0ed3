"""Text to tokens and back: the tokenizer, chat templates, streamed text and stop strings. No torch."""
