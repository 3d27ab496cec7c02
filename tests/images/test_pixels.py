import base64
import struct
import sys
import zlib

import pytest
from PIL import ExifTags, ImageChops, ImageOps
from PIL import Image as Pillow

from okazu.images import Image
from okazu.pixels import BadImage, rgb
from tests.harness.images import broken_files, picture, saved
from tests.harness.processes import run


def distance(one, other):
    return max(most for _, most in ImageChops.difference(one, other).getextrema())


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_turned_as_a_viewer_turns_it(kind, orientation, tmp_path):
    (exif := Pillow.Exif())[ExifTags.Base.Orientation] = orientation
    (file := tmp_path / "a").write_bytes(saved(picture(), kind, exif=exif))
    with Pillow.open(file) as opened:
        expected = ImageOps.exif_transpose(opened)
    image = Image.of(file)
    assert (image.width, image.height) == expected.size and distance(rgb(file), expected) == 0


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("L", "JPEG"), ("1", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("I;16", "PNG")],
)
def test_each_kind_of_pixel_keeps_its_shade(mode, kind):
    shade = 255 if mode == "1" else 102
    plain = Pillow.new("RGB", (32, 32), (shade,) * 3)
    given = Pillow.new(mode, plain.size, shade * 257) if mode == "I;16" else plain.convert(mode)
    assert distance(rgb(saved(given, kind)), plain) <= 1


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_black_ink_on_nothing_is_on_white(mode, kind):
    ink = Pillow.new("RGBA", (2, 1))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    shown = rgb(saved(ink.convert(mode), kind, lossless=True))
    assert shown.tobytes() == bytes([0] * 3 + [255] * 3)
    assert rgb(saved(Pillow.new("P", (1, 1)), transparency=0)).tobytes() == b"\xff" * 3


def test_base64_is_read_as_people_send_it():
    data = saved(picture())
    plain = base64.b64encode(data).decode()
    spellings = [plain, plain.rstrip("="), base64.encodebytes(data).decode()]
    spellings += [base64.urlsafe_b64encode(data).decode(), f" DATA:image/jpeg;base64,{plain}\n"]
    assert {Image.of_text(each).data for each in spellings} == {data}


@pytest.mark.parametrize("text", ["https://example.invalid/a.png", "file:///a.png", "/a.png", ""])
def test_no_address_is_followed(text):
    with pytest.raises(BadImage, match="fetches no URL and opens no path"):
        Image.of_text(text)


def test_a_phones_largest_photo_is_read_at_half_its_size():
    data = bytearray(saved(Pillow.new("L", (16, 16)), "JPEG"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = struct.pack(">HH", 12240, 16320)
    assert (Image.of(bytes(data)).width, Image.of(bytes(data)).height) == (8160, 6120)


def test_broken_files_are_refused_under_a_memory_cap(tmp_path):
    files = broken_files()
    swollen = b"zTXt" + b"k\0\0" + zlib.compress(bytes(2**28))
    chunk = struct.pack(">I", len(swollen) - 4) + swollen + struct.pack(">I", zlib.crc32(swollen))
    files["swollen"] = (png := saved(picture()))[:33] + chunk + png[33:], "damaged|is no PNG"
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    script = """if True:
        import pathlib, re, sys
        from okazu.pixels import BadImage, rgb
        for name, cause in zip(sys.argv[1::2], sys.argv[2::2]):
            try:
                rgb(pathlib.Path(name))
            except BadImage as error:
                print(name if re.search(cause, str(error)) else error)
    """
    arguments = [each for name, (_, cause) in files.items() for each in (name, cause)]
    capped = "prlimit", f"--data={128 * 2**20}", sys.executable, "-c", script
    assert run(tmp_path, *capped, *arguments).stdout.splitlines() == list(files)
