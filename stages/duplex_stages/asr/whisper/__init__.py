"""The `whisper` stage runs Whisper, and checks what it writes."""
