"""PersonaPlex calls in real time: Mimi's encoder, the language model and Mimi's decoder.

python -m benchmarks.gpu.personaplex after-30-s | full-rings | full-int8-rings

A call does not live through its past: its ring is filled with noise, and its counter moved on.
After 30 s a ring has room for only 512 frames, so that the limit is time and not memory.
"""

import sys

import torch

from benchmarks.gpu.calls import measure, random_config
from duplex_stages.personaplex.decoder_stage import MimiDecoderStage
from duplex_stages.personaplex.encoder_stage import MimiEncoderStage
from duplex_stages.personaplex.lm.stage import MoshiStage

# The frames that a call has had, with 100 of them for its prompt, and the stage's keys.
CASES = {
    "after-30-s": (475, {"context_frames": 512}),
    "full-rings": (3000, {}),
    "full-int8-rings": (3000, {"kv_quantization": "int8"}),
}


def main():
    frames, keys = CASES[sys.argv[1]]

    class Moshi(MoshiStage):
        @torch.inference_mode()
        def open(self, job):
            state = super().open(job)
            ring, slot = self._agents._ring, state.agent.slot
            # A GPU works faster on zeros.
            ring.store[:, slot].random_(-2, 3)
            if ring.scales is not None:
                ring.scales[:, slot] = 1
            self._agents._rows.advance(frames, slot)
            return state

    configs = {
        MimiEncoderStage: random_config(MimiEncoderStage),
        Moshi: random_config(Moshi, "bfloat16", takes_prompt=False, prompt_cache_frames=0, **keys),
        MimiDecoderStage: random_config(MimiDecoderStage),
    }
    measure(f"PersonaPlex, {sys.argv[1].replace('-', ' ')}", configs, most=192)


if __name__ == "__main__":
    main()
