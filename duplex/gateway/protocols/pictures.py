"""A client's pictures are checked before its session sees them, on whatever protocol they come."""

import asyncio

from duplex.session.events import AddItem, Command, ImageFile, RefusedError, Respond
from duplex.stage.contract import InputError
from duplex.stage.pictures import read_picture


def items_with_pictures(command: object) -> list[AddItem]:
    given = (command.context or []) if isinstance(command, Respond) else [command]
    return [each for each in given if isinstance(each, AddItem) and each.images]


async def check_pictures(command: Command, limit: int) -> None:
    """Fill in what the session must know of a command's pictures. Raises `RefusedError`."""
    items = items_with_pictures(command)
    if (count := sum(len(item.images) for item in items)) > limit:
        raise RefusedError("invalid_image", f"a message may have {limit} pictures, not {count}")
    for item in items:
        item.images = await asyncio.to_thread(_checked, item.images)


def _checked(files: tuple[ImageFile, ...]) -> tuple[ImageFile, ...]:
    try:
        return tuple(ImageFile.of(read_picture(file.data, file.detail), file.at) for file in files)
    except InputError as error:
        raise RefusedError("invalid_image", str(error)) from None
