"""OpenAI's HTTP routes for speech, transcription and models run on the stages that calls use."""
