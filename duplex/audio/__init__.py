"""Sample formats, streaming resampling and audio files."""
