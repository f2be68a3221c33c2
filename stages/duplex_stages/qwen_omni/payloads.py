"""For each spoken reply, the Thinker sends the Talker a prompt and then its text.

Both carry rows of the Thinker's width, so the Talker needs none of the Thinker's tensors.
"""

from typing import TYPE_CHECKING, Self

import msgspec

from duplex.stage.payloads import Payload, Sampling
from duplex_stages.options import DType

if TYPE_CHECKING:
    from torch import Tensor

MARK_ROWS = 6


class Embeddings(msgspec.Struct, array_like=True, frozen=True):
    """`Embeddings` are a matrix with at least one row."""

    dtype: DType
    width: int
    data: bytes

    @classmethod
    def of(cls, rows: "Tensor") -> Self:
        import torch

        dtype = msgspec.convert(str(rows.dtype).removeprefix("torch."), DType)
        return cls(dtype, rows.shape[1], rows.cpu().view(torch.uint8).numpy().tobytes())

    def tensor(self) -> "Tensor":
        import torch

        values = torch.frombuffer(bytearray(self.data), dtype=getattr(torch, self.dtype))
        return values.view(-1, self.width)


class TalkerPrompt(Payload, frozen=True):
    """A `TalkerPrompt` opens a reply with the user's messages, and says who is to speak."""

    voice: str
    sampling: Sampling
    rows: Embeddings
    """One for each token of the messages, and then `MARK_ROWS`: the three that open the
    assistant's turn, and the text's PAD, BOS and EOS."""
    is_media: list[bool]
    """For each token of the messages. If so, its row is a hidden state and not an embedding."""
    positions: list[tuple[int, int, int]]
    """For M-RoPE, up to the end of the last picture."""
    aside: bool = False
    """The conversation does not go on from it, so it should not displace that in a cache."""
    speed: float = 1.0


class TalkerText(Payload, frozen=True):
    """`TalkerText` is the next piece of the reply, and the embeddings of its tokens."""

    text: str
    rows: Embeddings


class TalkerTextEnd(Payload, frozen=True):
    """`TalkerTextEnd` says that the words are over, though the Thinker goes on with a tool call.

    The Talker reads several tokens ahead of its speech, so it would stop in mid-word for the call.
    """
