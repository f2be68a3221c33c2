"""The Thinker's parts are put together here, and make what it sends to the Talker."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil

import msgspec
import numpy as np
from msgspec.structs import replace

from duplex.stage.contract import InputError, StageError
from duplex.stage.payloads import AudioPart, Media, Message, Prompt, Sampling, Voice
from duplex_stages.llm.local.draft import Draft
from duplex_stages.llm.local.writer import LanguageModel, Writer
from duplex_stages.nn.paged.slots import Row
from duplex_stages.options import with_overrides
from duplex_stages.qwen_omni import dummy
from duplex_stages.qwen_omni.checkpoint import OmniPart
from duplex_stages.qwen_omni.config import ThinkerConfig
from duplex_stages.qwen_omni.payloads import Embeddings, TalkerPrompt, TalkerText
from duplex_stages.qwen_omni.thinker.audio_encoder import AudioShape
from duplex_stages.qwen_omni.thinker.chat import OmniChat
from duplex_stages.qwen_omni.thinker.engine import ThinkerEngine
from duplex_stages.qwen_omni.thinker.media import MediaToken, rotary_positions
from duplex_stages.qwen_omni.thinker.vision_encoder import VisionShape

MAX_SPOKEN_TOKENS = 1024
"""The makers' limit for a reply. It is about five minutes, which the Talker's context holds."""
# The Talker only ever answers a user, so a given text needs one too.
_BEFORE_GIVEN_TEXT = Message("user", "Read this aloud.")


class _TalkerNeeds(msgspec.Struct):
    """`_TalkerNeeds` is all that the Thinker reads of `talker_config`."""

    accept_hidden_layer: int
    speaker_id: dict[str, int]


class _HandOver(msgspec.Struct):
    """A `_HandOver` holds the keys of config.json that say what passes between the stages."""

    im_start_token_id: int
    user_token_id: int
    assistant_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int
    talker_config: _TalkerNeeds


def read_chat(config: ThinkerConfig, part: OmniPart) -> OmniChat:
    audio = part.read(AudioShape, "thinker_config", "audio_config")
    vision = part.read(VisionShape, "thinker_config", "vision_config")

    def grid_of(media: Media) -> tuple[int, ...]:
        if isinstance(media, AudioPart):
            return (audio.tokens_of(media),)
        if not config.sees:
            raise InputError("the Thinker cannot see, as its config has sees = false")
        return vision.grid_of(media, config.picture_tokens)

    if part.files:
        return OmniChat(part.files, grid_of)
    with dummy.chat_files() as files:
        return OmniChat(files, grid_of)


class Thinker:
    """A `Thinker` writes with the writer of the `decoder` stage, on an engine that hears."""

    def __init__(self, config: ThinkerConfig) -> None:
        self._config, part = config, OmniPart(config, "thinker")
        shape, self.chat = part.decoder_shape(), read_chat(config, part)
        ids = part.read(_HandOver)
        tap, speakers = ids.talker_config.accept_hidden_layer, ids.talker_config.speaker_id
        if not 0 < tap < shape.num_hidden_layers:
            raise StageError(f"accept_hidden_layer is {tap}, which is not inside {part.whose}")
        if unknown := [voice for voice in config.voices if voice not in speakers]:
            raise StageError(f'voices has "{unknown[0]}", but the model has {", ".join(speakers)}')
        self._user = [ids.im_start_token_id, ids.user_token_id]
        self._marks = [ids.im_start_token_id, ids.assistant_token_id, *self.chat.tokens("\n")]
        self._marks += ids.tts_pad_token_id, ids.tts_bos_token_id, ids.tts_eos_token_id

        def load_engine(context_tokens: int) -> ThinkerEngine:
            self.engine = ThinkerEngine(config, part, tap)
            return self.engine

        self.writer = Writer(config.for_writer(), LanguageModel(shape, self.chat, load_engine))

    def begin(self, session: int, prompt: Prompt, seed: int) -> Draft:
        asked, wanted = prompt.sampling, prompt.max_tokens or self._config.sampling.max_tokens
        if prompt.voice and prompt.max_tokens != 0:
            prompt = replace(prompt, max_tokens=min(wanted, MAX_SPOKEN_TOKENS))
        draft = self.writer.begin(session, prompt, seed if asked.seed is None else asked.seed)
        draft.sampling = with_overrides(
            draft.sampling, temperature=asked.text_temperature, top_k=asked.text_top_k
        )
        draft.last_word = None  # it would judge the end of a turn, but only of a typed one
        _row(draft).positions = np.array(rotary_positions(draft.tokens), np.int64).reshape(-1, 3)
        return draft

    def given_tokens(self, text: str) -> list[int]:
        """Raises `InputError` if the text is too long to be said."""
        if (count := len(tokens := self.chat.plain_tokens(text))) > MAX_SPOKEN_TOKENS:
            raise InputError(f"Qwen3-Omni says up to {MAX_SPOKEN_TOKENS} tokens, not {count}")
        return tokens

    def talker_prompt(self, voice: Voice, draft: Draft | None) -> TalkerPrompt:
        """Open the speech of a draft whose prompt has been read, or else of a given text."""
        if draft:
            tokens = draft.tokens[: draft.reply_start]
        else:
            tokens = self.chat.encode([_BEFORE_GIVEN_TEXT], answer=False)
        places = self._heard_places(tokens)
        heard = [tokens[place] for place in places]
        rows = self.engine.embed(heard + self._marks, _row(draft).slots[places] if draft else None)
        named = Voice(voice.name and voice.name.lower())
        return TalkerPrompt(
            named.choose(self._config.languages_by_voice()),
            draft.prompt.sampling if draft else Sampling(),
            Embeddings.of(rows),
            [isinstance(token, MediaToken) for token in heard],
            rotary_positions(heard),
            aside=draft is None or draft.prompt.aside,
            speed=voice.speed,
        )

    def talker_text(self, text: str, tokens: Sequence[int]) -> TalkerText:
        return TalkerText(text, Embeddings.of(self.engine.embed(tokens)))

    def _heard_places(self, tokens: list[int]) -> list[int]:
        """Where the user's latest messages are, up to `talker_prompt_tokens` of them.

        The oldest go in strides of half of that, so the Talker's cache is seldom out of date.
        """
        starts = [at for at, token in enumerate(tokens) if token == self._user[0]]
        messages = [range(*ends) for ends in pairwise([*starts, len(tokens)])]
        own = [each for each in messages if tokens[each.start : each.start + 2] == self._user]
        places, most = [place for each in own for place in each], self._config.talker_prompt_tokens
        if (excess := len(places) - most) <= 0:
            return places
        cut = ceil(excess / (most // 2)) * (most // 2)
        firsts = [0, *accumulate(map(len, own[:-1]))]
        first = next((each for each in firsts if each >= cut), firsts[-1])
        if first >= excess:
            return places[first:]
        return places[first : first + 3] + places[3 - most :]  # one message's header and its end


def _row(draft: Draft) -> Row:
    assert isinstance(draft.row, Row)
    return draft.row
