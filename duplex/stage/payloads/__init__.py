"""Payloads are what sessions and stages send each other. Edges route them by their type."""

from duplex.stage.payloads.base import Payload
from duplex.stage.payloads.listening import (
    LISTEN_RATE_HZ,
    Activity,
    Audio,
    Completeness,
    Pause,
    Thresholds,
    Transcript,
    Utterance,
)
from duplex.stage.payloads.messages import AudioPart, Detail, ImagePart, Media, Message, Part
from duplex.stage.payloads.model_led import Beat, Briefed, Briefing, Hush, Picture, Sound
from duplex.stage.payloads.prompts import Prompt, Sampling, Temperature, Text, TopK, Usage
from duplex.stage.payloads.speech import CLIP_RATE_HZ, Say, Speech, Voice, Word
from duplex.stage.payloads.tools import Tool, ToolCall, ToolRequest, ToolResult

__all__ = [
    "CLIP_RATE_HZ",
    "LISTEN_RATE_HZ",
    "Activity",
    "Audio",
    "AudioPart",
    "Beat",
    "Briefed",
    "Briefing",
    "Completeness",
    "Detail",
    "Hush",
    "ImagePart",
    "Media",
    "Message",
    "Part",
    "Pause",
    "Payload",
    "Picture",
    "Prompt",
    "Sampling",
    "Say",
    "Sound",
    "Speech",
    "Temperature",
    "Text",
    "Thresholds",
    "Tool",
    "ToolCall",
    "ToolRequest",
    "ToolResult",
    "TopK",
    "Transcript",
    "Usage",
    "Utterance",
    "Voice",
    "Word",
]

SESSION_TAKES: tuple[type[Payload], ...] = (
    Activity,
    Beat,
    Briefed,
    Transcript,
    Completeness,
    Text,
    Speech,
    ToolCall,
    ToolResult,
    Usage,
)
