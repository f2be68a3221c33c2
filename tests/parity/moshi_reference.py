"""The makers' language model, and its weights in the layout of the published files."""

import re
from collections import defaultdict

import torch
from moshi.models import LMModel, loaders


def unfilled(shape, context=3000):
    """Their model in our `shape`, with no storage behind its tensors."""
    sizes = {
        "dim": shape.width,
        "num_heads": shape.width // 128,
        "num_layers": shape.layers,
        "hidden_scale": 1.5 * shape.hidden / shape.width,
        "text_card": shape.text_tokens,
        "context": context,
        "dep_q": shape.depformer_steps,
        "depformer_dim": shape.depformer_width,
        "depformer_num_heads": shape.depformer_width // 64,
        "depformer_num_layers": shape.depformer_layers,
        "depformer_dim_feedforward": shape.depformer_hidden * 3 // 2,
    }
    return LMModel(device="meta", **loaders._lm_kwargs | sizes).eval()


def published(model):
    """They split attention's matrices by step as they load. The files have them stacked."""
    parts = defaultdict(list)
    for name, tensor in model.state_dict().items():
        name = re.sub(r"in_projs\.\d+\.weight", "in_proj_weight", name)
        parts[re.sub(r"out_projs\.\d+", "out_proj", name)].append(tensor)
    return {name: torch.cat(tensors) for name, tensors in parts.items()}


def filled(shape, tensors, context=3000):
    """Their model with the first eight depformer steps of `tensors`, which is all it can run."""
    model = unfilled(shape, context)
    wanted = published(model).items()
    model.load_state_dict({name: tensors[name][: len(like)] for name, like in wanted}, assign=True)
    return model
