"""Our decoder's time for a step beside its peers', and what each form of weights costs in quality.

python -m benchmarks.decoder                                    # beside llama.cpp, on the CPU
python -m benchmarks.decoder --device cuda --random qwen3-1.7b  # published shape, random weights
"""

import argparse
import statistics
import tempfile
import time

import torch
import transformers

from benchmarks.peer import tokens as llama_cpp
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.llm.local.engine import load_engine
from duplex_stages.nn.shape import DecoderShape
from tests.support.agreement import Reference

TARGETS = "int8 is level with llama.cpp's Q8_0, and has the top token of fp32 96% of the time."
MODEL = DecoderConfig(kind="decoder").model
CONTEXT, STEPS, ROWS = 400, 32, (1, 4, 8)
SHAPES = {
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936),
}
SHAPE_KEYS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim vocab_size"
)


def ours(model, **keys):
    config = DecoderConfig(kind="decoder", model=model, prefill_tokens=512, **keys)
    return load_engine(config, DecoderShape.read(ModelFiles(model)), 1024)


def our_step_ms(engine, count):
    """Each row has its own context, as in llama.cpp's benchmark."""
    rows = [engine.pool.new_row() for _ in range(count)]
    for row in rows:
        engine.step([row], [range(CONTEXT)], [])
    ms = mean_ms(lambda: engine.step(rows, [[CONTEXT]] * count, range(count)))
    for row in rows:
        row.truncate(0)
    return ms


def transformers_step_ms(model, count):
    tokens, cache = torch.arange(CONTEXT, device=model.device), transformers.DynamicCache()
    model(tokens.expand(count, -1), past_key_values=cache, logits_to_keep=1)
    return mean_ms(lambda: model(tokens[:count, None], past_key_values=cache).logits.cpu())


def mean_ms(step):
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.fmean(times) * 1000


def report(name, times_ms):
    print(f"| {name} | {' | '.join(f'{ms:.1f}' for ms in times_ms)} |", flush=True)


def race_on_cpu(model):
    for threads in (1, 2):
        if model == MODEL:
            report(
                f"llama.cpp, Q8_0, threads: {threads}", llama_cpp.step_ms(threads, ROWS).values()
            )
        engine = ours(model, quantization="int8", threads=threads)
        report(f"ours, int8, threads: {threads}", (our_step_ms(engine, rows) for rows in ROWS))
    engine = ours(model, quantization="fp16", threads=2)
    report("ours, fp16, threads: 2", (our_step_ms(engine, rows) for rows in ROWS))


@torch.inference_mode()
def race_on_gpu(model, device):
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").to(device)
    report("transformers, bfloat16", (transformers_step_ms(peer, rows) for rows in ROWS))
    engine = ours(model, device=device, dtype="bfloat16")
    report("ours, bfloat16", (our_step_ms(engine, rows) for rows in ROWS))


def compare_quality(model):
    reference = Reference(model, passages=8)
    for quantization in ("int8", "fp16"):
        same, divergence = reference.compare(ours(model, quantization=quantization))
        print(f"{quantization}: the same top token {same:.1%}, mean KL divergence {divergence:.1e}")


def random_checkpoint(name, folder, device):
    model_type, *sizes = SHAPES[name]
    sizes = dict(zip(SHAPE_KEYS.split(), sizes, strict=True))
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=True, **sizes)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random", choices=SHAPES)
    parser.add_argument("--only", choices=["speed", "quality"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(TARGETS)
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        if arguments.random:
            model = random_checkpoint(arguments.random, folder, arguments.device)
        if arguments.only != "quality":
            print(f"| ms a step | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
            if arguments.device == "cpu":
                race_on_cpu(model)
            else:
                race_on_gpu(model, arguments.device)
        if arguments.only != "speed" and not arguments.random:
            compare_quality(model)


if __name__ == "__main__":
    main()
