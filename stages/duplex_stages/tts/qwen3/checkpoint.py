"""A checkpoint is read as data, in the published layout. None of its code is run."""

from typing import Any, Literal

import msgspec
import structlog

from duplex.stage.contract import StageError
from duplex_stages.codecs.qwen.shape import QuantizedCodecShape
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.config_file import convert_config, read_config
from duplex_stages.nn.quantization import Dequantized
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.weights import Checkpoint
from duplex_stages.options import SeededConfig
from duplex_stages.qwen_speech.tokenizer import load_tokenizer
from duplex_stages.tts.qwen3 import dummy
from duplex_stages.tts.qwen3.config import MODEL_TYPES, Qwen3TalkerConfig
from duplex_stages.tts.qwen3.speaker_encoder import SpeakerShape

_CODEC_FOLDER = "speech_tokenizer/"


class _Layers(DecoderShape, frozen=True):
    """`_Layers` describes the Talker's layers or the predictor's, which are Qwen3's."""

    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False


class TalkerShape(msgspec.Struct, frozen=True):
    """A `TalkerShape` holds what we read of `talker_config`, beside the shapes of its layers."""

    text_vocab_size: int
    text_hidden_size: int
    num_code_groups: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    code_predictor_config: dict[str, Any]
    spk_id: dict[str, int] | None = None
    spk_is_dialect: dict[str, str | bool] | None = None


class ModelShape(msgspec.Struct, frozen=True):
    """A `ModelShape` holds what we read of config.json."""

    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tts_model_size: str
    im_start_token_id: int
    im_end_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int
    talker_config: TalkerShape
    speaker_encoder_config: SpeakerShape = SpeakerShape()


class CodecFormat(msgspec.Struct, frozen=True):
    """A `CodecFormat` holds what we read of the codec's config.json."""

    input_sample_rate: int
    output_sample_rate: int
    decoder_config: QuantizedCodecShape
    encoder_config: dict[str, Any]


class CodecCheckpoint:
    """A `CodecCheckpoint` opens the codec, which is published alone and inside each model."""

    def __init__(self, config: SeededConfig) -> None:
        self._seed = config.random_weights_seed or 0
        self.files = files = (
            ModelFiles(config.model) if config.random_weights_seed is None else None
        )
        table = read_config(files) if files else dummy.codec_config(config.random_size)
        self._folder = _CODEC_FOLDER if table.get("model_type") == "qwen3_tts" else ""
        if files and self._folder:
            table = read_config(files, self._folder)
        _check_type(table, "qwen3_tts_tokenizer_12hz", config.model)
        self.format = convert_config(table, CodecFormat, f'the codec of "{config.model}"')

    def weights(self, *, without: str) -> Checkpoint | dummy.DummyWeights:
        """Open its tensors, less the half that is named: "encoder." or "decoder."."""
        if not self.files:
            return dummy.DummyWeights(self._seed)
        weights = Checkpoint(self.files, f"{self._folder}model.safetensors")
        weights.leave_out(without)
        return weights


class TalkerCheckpoint:
    """A `TalkerCheckpoint` opens a model, and raises `StageError` if it does not fit the config."""

    def __init__(self, config: Qwen3TalkerConfig) -> None:
        name = config.model
        files = ModelFiles(name) if config.random_weights_seed is None else None
        table = read_config(files) if files else dummy.model_config(config)
        _check_type(table, "qwen3_tts", name)
        whose = f'the Talker of "{name}"'
        self.shape = convert_config(table, ModelShape, whose)
        self._check_voices(config)
        talker = self.shape.talker_config
        # The config names M-RoPE, but its three axes always hold the same position.
        self.talker, self.predictor = (
            convert_config(each, _Layers, whose, model_type="qwen3")
            for each in (table["talker_config"], talker.code_predictor_config)
        )
        self.codec = CodecCheckpoint(config)
        codec = self.codec.format.decoder_config
        drawn = talker.num_code_groups, self.predictor.vocab_size
        if drawn != (codec.num_quantizers, codec.codebook_size):
            raise StageError(
                f"{whose} draws {drawn[0]} codes below {drawn[1]}, but its codec "
                f"takes {codec.num_quantizers} below {codec.codebook_size}"
            )
        self.tokenizer = load_tokenizer(files) if files else dummy.tokenizer()
        self.tokenizer.encode_special_tokens = True  # so that a text cannot pass for a mark
        self.weights: Dequantized | dummy.DummyWeights
        if files:
            self.weights = Dequantized(files, ("",), table.get("quantization_config"), f'"{name}"')
        else:
            structlog.get_logger().warning("Qwen3-TTS has random weights: its output is noise")
            self.weights = dummy.DummyWeights(config.random_weights_seed or 0)
        self.files = files

    def _check_voices(self, config: Qwen3TalkerConfig) -> None:
        name, task = config.model, config.task
        if (found := self.shape.tts_model_type) != MODEL_TYPES[task]:
            other = next(key for key, value in MODEL_TYPES.items() if value == found)
            raise StageError(f'task_type is "{task}", but "{name}" is a {other} model')
        speakers = self.shape.talker_config.spk_id or {}
        for key, voice in config.named_voices.items() if task == "CustomVoice" else ():
            if (speaker := (voice.speaker or key).lower()) not in speakers:
                raise StageError(
                    f'"{name}" has no speaker "{speaker}": set voices to some of its own, which '
                    f"are {', '.join(speakers)}"
                )
            if voice.instructions and self.shape.tts_model_size == "0b6":
                raise StageError(f"voices.{key}.instructions: the 0.6B models follow none")


def _check_type(table: dict[str, Any], wanted: str, model: str) -> None:
    if (found := table.get("model_type")) != wanted:
        raise StageError(f'"{model}" has model_type "{found}", but this stage runs "{wanted}"')
