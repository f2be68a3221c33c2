"""Three engines run our networks, and none imports another.

`paged` decodes prompts and replies of any length with torch, for Llama, Qwen and MiniCPM-o. `int8`
decodes Llama and Qwen faster on a CPU, with ONNX Runtime and without torch. `streaming` steps
endless streams frame by frame, for Mimi and Moshi.
"""
