"""Qwen3-TTS is a Talker that reads text as it is written, and a codec that voices its frames."""
