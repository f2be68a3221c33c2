"""Pictures for tests: plain colours, which a scripted model can name."""

import base64
import io

from PIL import Image

from duplex.stage.pictures import decode_picture, read_picture

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def saved(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def painted(colour="red", size=(64, 48), kind="JPEG"):
    return saved(Image.new("RGB", size, COLOURS.get(colour, colour)), kind)


def image_part(colour="red", size=(64, 48)):
    return read_picture(painted(colour, size))


def data_uri(data, media_type="image/jpeg"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def colour_of(image):
    """The name of the strongest colour in the corner of an `ImagePart`."""
    pixel = decode_picture(image).getpixel((0, 0))
    return list(COLOURS)[pixel.index(max(pixel))]
