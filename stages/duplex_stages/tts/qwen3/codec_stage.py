"""The `qwen3-tts-codec` stage turns the Talker's frames into sound."""

from collections.abc import Sequence
from pathlib import Path

from duplex_stages.qwen_speech.codec_stage import CodecStage
from duplex_stages.threads import use_torch_threads
from duplex_stages.tts.qwen3.config import Qwen3CodecConfig


class Qwen3CodecStage(CodecStage):
    """A `Qwen3CodecStage` runs the decoder's half of Qwen3-TTS's codec."""

    Config = Qwen3CodecConfig

    @classmethod
    def pull(cls, config: Qwen3CodecConfig) -> Sequence[Path]:
        from duplex_stages.tts.qwen3.checkpoint import CodecCheckpoint

        checkpoint = CodecCheckpoint(config)
        checkpoint.weights(without="encoder.")
        return checkpoint.files.used if checkpoint.files else ()

    def __init__(self, config: Qwen3CodecConfig) -> None:
        from duplex_stages.codecs.qwen.decoder import CodecDecoder
        from duplex_stages.nn.layers.biased import Layers
        from duplex_stages.nn.layers.linear import fitting, place
        from duplex_stages.tts.qwen3.checkpoint import CodecCheckpoint

        use_torch_threads(config)
        checkpoint = CodecCheckpoint(config)
        weights, codec = checkpoint.weights(without="encoder."), checkpoint.format
        with fitting(config, "the codec", "streams"):
            placement = place(config.device, config.dtype, config.weight_format, blocked=True)
            layers = Layers(weights, placement, "decoder.")
            decoder = CodecDecoder(codec.decoder_config, layers, config.batch_size)
        weights.finish()
        rate_hz = codec.output_sample_rate
        super().__init__(config, decoder, rate_hz, config.max_voices, config.trim_ms)
