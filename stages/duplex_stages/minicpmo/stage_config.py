"""All of MiniCPM-o's stages share these config keys."""

from typing import Annotated

from msgspec import Meta

from duplex_stages.options import SeededConfig


class MiniCPMConfig(SeededConfig, frozen=True, kw_only=True):
    """A `MiniCPMConfig` names the checkpoint, and says where the stage runs."""

    model: str = "openbmb/MiniCPM-o-4_5"
    # These four come from the checkpoint. Set one if it is repacked, or leaves that one unsaid.
    sub_config: str | None = None
    architecture: str | None = None
    task_type: str | None = None
    codec_rate_hz: Annotated[int, Meta(ge=1, le=200)] | None = None
