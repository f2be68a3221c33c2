import os

# `moshi` reads these as it is imported. Compiling would take minutes, and graphs would hide logits.
os.environ["NO_TORCH_COMPILE"] = os.environ["NO_CUDA_GRAPH"] = "1"
