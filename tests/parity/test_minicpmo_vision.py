"""SigLIP is compared with transformers' Idefics2, and the resampler with torch's own attention."""

import json

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from duplex.stage.pictures import decode_picture
from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo import dummy
from duplex_stages.minicpmo.thinker.entries import SlicedPicture
from duplex_stages.minicpmo.thinker.slicer import slice_picture
from duplex_stages.minicpmo.vision.encoder import VisionEncoder, VisionShape
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.nn.weights import Checkpoint
from tests.stages.minicpmo.checkpoints import (
    REAL,
    reference_vision,
    write_default_clip,
    write_random,
)
from tests.stages.minicpmo.thinking import photo, turn_thinker


class Eye(torch.nn.ModuleDict):
    """An `Eye` is the reference. It is told each size, and so knows nothing of slicing."""

    @classmethod
    def load(cls, model):
        files = ModelFiles(model)
        eye = cls(reference_vision(json.loads(files.get("config.json").read_text())))
        weights = Checkpoint(files, prefixes=("vpm.", "resampler."))
        for name, tensor in eye.eval().requires_grad_(False).state_dict().items():
            tensor.copy_(weights.take(name, *tensor.shape))
        return eye

    def see(self, image, overview_size, sliced_size=None, *, rows=1, columns=1):
        picture = decode_picture(image)
        tiles = [picture.resize(overview_size, Image.BICUBIC)]
        if sliced_size:
            whole = picture.resize(sliced_size, Image.BICUBIC)
            wide, high = whole.width // columns, whole.height // rows
            corners = [(x * wide, y * high) for y in range(rows) for x in range(columns)]
            tiles += [whole.crop((x, y, x + wide, y + high)) for x, y in corners]
        return [*map(self._embed, tiles)]

    def _embed(self, tile):
        pixels = (torch.tensor(np.asarray(tile)).permute(2, 0, 1) / 255 - 0.5) / 0.5
        parts = self.resampler
        x = parts.ln_kv(parts.kv_proj(self.vpm(pixels[None]).last_hidden_state[0]))
        quarter = x.shape[1] // 4
        row, column = np.divmod(np.arange(len(x)), tile.width // 14)
        rates = 1e-4 ** (np.arange(quarter) / quarter)
        waves = [wave(np.outer(at, rates)) for at in (column, row) for wave in (np.sin, np.cos)]
        keys = x + torch.tensor(np.hstack(waves), dtype=x.dtype)
        return parts.ln_post(parts.attn(parts.ln_q(parts.query), keys, x)[0]) @ parts.proj


@pytest.mark.parametrize("drops_last", [False] if REAL else [False, True])
def test_pictures_of_several_callers_encoded_together_match_the_reference(tmp_path, drops_last):
    if not REAL:  # this wide, the resampler has two heads
        write_random(tmp_path, hidden_size=256, drop_vision_last_layer=drops_last)
        write_default_clip(tmp_path)
    eye = Eye.load(model := REAL or str(tmp_path))
    images = [photo(640, 480), photo(1280, 720, 1), photo(64, 48, 2), photo(40, 800, 3)]
    theirs = [
        eye.see(images[0], (518, 392), (728, 546), columns=2),
        eye.see(images[1], (602, 336), (1470, 812), columns=3, rows=2),
        eye.see(images[2], (518, 392)),
        eye.see(images[3], (98, 2002)),
    ]
    thinker = turn_thinker(model=model, random_weights_seed=None)._thinker
    ours = thinker.see([slice_picture(SlicedPicture.of(image, 9)) for image in images])
    for one, tiles in zip(ours, theirs, strict=True):
        assert tiles[0].std(dim=0).mean() > 0.01, "the queries find different things"
        torch.testing.assert_close(one, torch.cat(tiles), atol=2e-3, rtol=1e-3)


def test_the_published_size_has_the_references_names_and_shapes():
    with torch.device("meta"):
        left = torch.nn.ModuleDict(reference_vision(dummy.PUBLISHED)).state_dict()
    assert round(sum(each.numel() for each in left.values()) / 1e7) == 51

    class Weights:
        def take(self, name, *shape):
            assert left[name].shape == shape
            return left.pop(name)

    shape = msgspec.convert(dummy.PUBLISHED, VisionShape)
    VisionEncoder(shape, Weights(), Placement(torch.device("meta"), torch.bfloat16))
    assert not left
