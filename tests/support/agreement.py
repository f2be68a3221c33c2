"""An engine's predictions are compared with those of transformers in fp32, on our guide's prose."""

import numpy as np
import torch
import transformers

from duplex_stages.hub import ModelFiles
from tests.support.serving import ROOT

_PASSAGE_TOKENS = 512


class Reference:
    """A `Reference` holds the start of some pages, and what should follow each token."""

    @torch.inference_mode()
    def __init__(self, model, passages):
        files = ModelFiles(model)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(files.get("tokenizer.json"))
        )
        files.get("config.json")
        folder = files.get("model.safetensors").parent
        exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        pages = sorted((ROOT / "docs" / "guide").glob("*.md"))[:passages]
        self._passages = [tokenizer.encode(page.read_text())[:_PASSAGE_TOKENS] for page in pages]
        logits = [exact(torch.tensor([tokens])).logits[0] for tokens in self._passages]
        self._logs = torch.cat(logits).log_softmax(1)

    def compare(self, engine):
        """Return the share of tokens with the same likeliest successor, and the mean divergence."""
        logits = []
        for tokens in self._passages:
            logits.append(engine.step([row := engine.pool.new_row()], [tokens], range(len(tokens))))
            row.truncate(0)
        logs, due = torch.from_numpy(np.concatenate(logits)).log_softmax(1), self._logs
        same = (logs.argmax(1) == due.argmax(1)).float().mean()
        return float(same), float((due.exp() * (due - logs)).sum(1).mean().abs())
