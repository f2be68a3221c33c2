"""Qwen's codec decoder turns frames of codes into sound, for Qwen3-TTS and Qwen3-Omni."""
