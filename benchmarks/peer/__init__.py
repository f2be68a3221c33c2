"""The peer is Pipecat with faster-whisper, llama.cpp and Piper, given the same models as ours."""
