"""Text to tokens, and tokens to the tensors that a language model trains on."""
