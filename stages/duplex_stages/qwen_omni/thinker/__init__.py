"""The Thinker is a language model with experts, which also reads sound and pictures."""
