"""An engine runs Whisper's network: ONNX Runtime on a CPU, and CTranslate2 on a GPU."""
