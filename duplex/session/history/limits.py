"""These limits bound what a client may put into a session, on any protocol."""

from duplex.audio.formats import is_louder
from duplex.config.schema import MAX_NAME_CHARS, MAX_TEXT_CHARS, check_tools
from duplex.session.events import AddItem, RefusedError, Respond
from duplex.session.history.conversation import Conversation, Item
from duplex.stage.payloads import CLIP_RATE_HZ

MAX_ITEMS = 10_000
MAX_CHARS = 4_000_000
LONGEST_CLIP_S = 30
_MIN_CLIP_S = 1
_SILENT_DBFS = -60


class Quota:
    """The `Quota` counts the text that the client has written, as it comes."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._charged: dict[Item, int] = {}
        self._chars = 0

    def check(self, text: str) -> None:
        """Raises `RefusedError` if there is no room for one more item with this text."""
        if len(self._conversation.items) >= MAX_ITEMS or self._chars + len(text) > MAX_CHARS:
            raise RefusedError(
                "conversation_full",
                f"a conversation may have {MAX_ITEMS} items and {MAX_CHARS} written characters: "
                "delete some items",
            )

    def charge(self, item: Item, text: str) -> None:
        self._charged[item] = len(text)
        self._chars += len(text)

    def refund(self, item: Item) -> None:
        self._chars -= self._charged.pop(item, 0)


def check_item(item: AddItem) -> None:
    """Raises `RefusedError`."""
    if item.images and item.role != "user":
        raise RefusedError("invalid_value", "only a user's item can have pictures")
    _check_size("an item's text", len(item.text), MAX_TEXT_CHARS)
    for name in ("item_id", "call_id", "name"):
        _check_size(name, len(getattr(item, name) or ""), MAX_NAME_CHARS)


def check_request(request: Respond) -> None:
    """Raises `RefusedError`."""
    try:
        check_tools(request.tools or ())
    except ValueError as error:
        raise RefusedError("invalid_value", str(error)) from None
    _check_size("voice", len(request.voice or ""), MAX_NAME_CHARS)
    pairs = (request.metadata or {}).items()
    _check_size("metadata", sum(len(key) + len(value) for key, value in pairs), MAX_TEXT_CHARS)
    context = request.context or []
    _check_size("a response's input", len(context), MAX_ITEMS, "items")
    named = [each for each in context if isinstance(each, str)]
    if len(set(named)) < len(named):  # or a few bytes could stand for hours of speech
        raise RefusedError("invalid_value", "a response's input may name an item only once")
    for each in context:
        if isinstance(each, AddItem):
            check_item(each)


def _check_size(what: str, size: int, limit: int, unit: str = "characters") -> None:
    if size > limit:
        raise RefusedError("invalid_value", f"{what} may have {limit} {unit}, not {size}")


def check_clip(pcm: bytes, *, can_clone: bool) -> None:
    """Raises `RefusedError`."""
    if not can_clone:
        raise RefusedError("unsupported_parameter", "these models cannot clone a voice")
    seconds = len(pcm) / 2 / CLIP_RATE_HZ
    if len(pcm) % 2:
        raise RefusedError("invalid_value", "a voice's clip must be whole 16-bit samples")
    if not _MIN_CLIP_S <= seconds <= LONGEST_CLIP_S:
        raise RefusedError(
            "invalid_value",
            f"a voice's clip must last {_MIN_CLIP_S} to {LONGEST_CLIP_S} s, not {seconds:.1f}",
        )
    if not is_louder(pcm, _SILENT_DBFS):
        raise RefusedError("invalid_value", "the voice's clip is silent")
