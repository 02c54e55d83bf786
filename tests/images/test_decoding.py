"""Images come out as a person sees them, and a bad one is refused by name."""

import io
import os
import pickle
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from tests.support.vision_models import picture
from torchtune_neuron.images import BadImage, ImageSource


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(content):
    source = ImageSource.from_bytes(content)
    image = source.open()
    assert (image.mode, image.size) == ("RGB", (source.width, source.height))
    return np.asarray(image)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_as_datasets_turns_it(kind, orientation):
    import datasets

    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    content = encoded(picture(0), kind, exif=exif)
    expected = np.asarray(datasets.Image().decode_example({"bytes": content, "path": None}))
    assert expected.shape[:2] == ((37, 26) if orientation > 4 else (26, 37))
    assert np.array_equal(seen(content), expected)
    assert np.array_equal(ImageSource.from_pillow(PIL.Image.open(io.BytesIO(content))).open(), expected)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {"quality": 100}, (0, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "TIFF", {}, (255, 0, 0)),
        ("1", 1, "TIFF", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 200, "PNG", {}, (1, 1, 1)),
        ("I;16", 7, "PNG", {"transparency": 7}, (255, 255, 255)),
        ("I;16B", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "PPM", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
    ],
)
def test_colours(mode, colour, kind, options, expected):
    assert (seen(encoded(PIL.Image.new(mode, (8, 8), colour), kind, **options)) == expected).all()


def header_only(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


BAD = {
    "empty": (b"", "not an image"),
    "web page": (b"<html>Not found</html>", "not an image"),
    "postscript": (encoded(picture(0), "EPS"), "not an image"),
    "heic": (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC photo.*Save it as JPEG"),
    "cut jpeg": (encoded(picture(0, 200, 200), "JPEG")[:-900], "damaged or incomplete"),
    "cut png": (encoded(picture(0))[:-900], "damaged or incomplete"),
    "large": (header_only(12_000, 11_000), "12,000 x 11,000 pixels, more than the limit of 128,000,000"),
    "huge": (header_only(90_000, 90_000), "limit of 128,000,000"),
    "pages": (encoded(picture(0), "TIFF", save_all=True, append_images=[picture(1)]), "several pages"),
    "heights": (encoded(PIL.Image.new("F", (4, 4), -3.0), "TIFF"), "grey levels from -3"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused(tmp_path, name):
    (file := tmp_path / "a.png").write_bytes(BAD[name][0])
    with pytest.raises(BadImage, match=rf"a\.png .*{BAD[name][1]}"):
        ImageSource.from_path(file)


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(BadImage, match="is not a file"):
        ImageSource.from_path(tmp_path / "a.png")


def test_a_source_is_its_content_and_notices_a_change(tmp_path):
    for name in "ab":
        picture(0, 200, 200).save(tmp_path / f"{name}.png")
    source = ImageSource.from_path(tmp_path / "a.png")
    assert source == ImageSource.from_path(tmp_path / "b.png") and len(pickle.dumps(source)) < 1000
    picture(1, 200, 200).save(tmp_path / "a.png")
    with pytest.raises(BadImage, match="has changed since"):
        source.open()
