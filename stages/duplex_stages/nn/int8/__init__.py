"""The int8 engine runs a Llama or Qwen decoder on a CPU, as one graph of ONNX Runtime."""
