"""The `qwen3-omni-code2wav` stage is the codec decoder that Qwen's speech models share."""

from collections.abc import Sequence
from pathlib import Path

from duplex_stages.qwen_omni.config import Code2WavConfig
from duplex_stages.qwen_speech.codec_stage import CodecStage
from duplex_stages.threads import use_torch_threads

RATE_HZ = 24000
FRAME_SAMPLES = 1920


class Code2WavStage(CodecStage):
    """A `Code2WavStage` gives 80 ms of sound for each frame, and a little less for the first."""

    Config = Code2WavConfig

    @classmethod
    def pull(cls, config: Code2WavConfig) -> Sequence[Path]:
        from duplex_stages.qwen_omni.checkpoint import OmniPart

        return OmniPart(config, "code2wav").paths

    def __init__(self, config: Code2WavConfig) -> None:
        from duplex_stages.codecs.qwen.decoder import CodecDecoder
        from duplex_stages.codecs.qwen.shape import CodecShape
        from duplex_stages.nn.layers.linear import fitting
        from duplex_stages.qwen_omni.checkpoint import OmniPart

        use_torch_threads(config)
        part = OmniPart(config, "code2wav")
        shape = part.read(CodecShape, "code2wav_config")
        with fitting(config, "Code2Wav", "replies"):
            decoder = CodecDecoder(shape, part.layers(), config.batch_size)
        part.weights.finish()
        super().__init__(config, decoder, RATE_HZ)
