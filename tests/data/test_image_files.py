"""An image's file gives what a viewer shows, or is refused by name before it is needed."""

import base64
import http.server
import io
import os
import struct
import threading
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vision_models import picture

from packtrain.console import UserError
from packtrain.data import image_files
from packtrain.data.image_files import BadImageFile, ImageFile
from packtrain.data.records import BadRecord

WHITE = [255, 255, 255]


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def pixels(data):
    opened = ImageFile.from_bytes(data).open()
    assert opened.mode == "RGB"
    return np.asarray(opened)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_and_its_size_are_turned_as_exif_says(kind):
    for orientation in range(10):
        exif = PIL.Image.Exif()
        exif[274] = orientation
        data = saved(picture(0), kind, exif=exif)
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        file = ImageFile.from_bytes(data)
        assert file.size == expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))
        assert np.array_equal(file.open(), expected)
        from_pillow = ImageFile.from_value(PIL.Image.open(io.BytesIO(data)))
        assert np.array_equal(from_pillow.open(), expected)


def test_transparency_is_put_on_white():
    rgba = PIL.Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 255], [0, 0, 0, 128]]], np.uint8))
    for image in (rgba, rgba.convert("LA")):
        assert pixels(saved(image)).tolist() == [[WHITE, [0, 0, 0], [127, 127, 127]]]
    grey = PIL.Image.fromarray(np.array([[0, 1]], np.uint8))
    palette = grey.copy()
    palette.putpalette([5, 5, 5, 1, 1, 1])
    for image, kind in ((palette, "PNG"), (palette, "GIF"), (grey, "PNG")):
        assert pixels(saved(image, kind, transparency=0)).tolist() == [[WHITE, [1, 1, 1]]]


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_grey_is_scaled_to_8_bits(kind, dtype, white):
    ramp = np.arange(256).reshape(16, 16)
    data = saved(PIL.Image.fromarray((ramp * white / 255).astype(dtype)), kind)
    assert np.array_equal(pixels(data)[..., 0], ramp)


def test_cmyk_keeps_its_colours():
    data = saved(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    assert np.abs(pixels(data).astype(int) - [255, 0, 0]).max() <= 2


def png_that_claims(width, height):
    data = saved(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is damaged, or is none of JPEG"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of JPEG"),
        (lambda: saved(picture(0, 200, 200), "JPEG")[:-2000], "cut short"),
        (lambda: saved(picture(0))[:-500], "cut short"),
        (lambda: png_that_claims(10_000, 10_000), "over the limit of 80,000,000 pixels"),
        (lambda: png_that_claims(90_000, 90_000), "over the limit of 80,000,000 pixels"),
        (lambda: saved(picture(0, 1, 201)), "201 × 1 pixels.* 200 to 1"),
        (lambda: saved(picture(0), "GIF", append_images=[picture(1)], save_all=True), "frames"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(content, cause, tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(content())
    with pytest.raises(BadImageFile, match=f"photo.png .*{cause}") as raised:
        ImageFile.from_path(path)
    assert raised.value.path == str(path)


def test_what_is_no_file_or_is_too_large_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("missing.png", "pipe", ".", "a\0b"):
        with pytest.raises(BadRecord, match=r"is not a file\. --image_folder"):
            ImageFile.from_value(name, tmp_path)
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(BadRecord, match="over the limit of 64 MB"):
        ImageFile.from_value("huge.png", tmp_path)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]), st.data())
def test_a_damaged_file_is_refused_or_else_opens_at_the_size_that_it_gave(kind, data):
    content = bytearray(saved(picture(0, 9, 14), kind))
    places = st.integers(0, len(content) - 1)
    content[data.draw(places)] = data.draw(st.integers(0, 255))
    end = data.draw(st.none() | places)
    try:
        file = ImageFile.from_bytes(bytes(content[:end]))
    except BadRecord:
        return
    assert file.open().size == file.size


def test_a_file_that_has_changed_or_gone_is_noticed(tmp_path):
    path = tmp_path / "a.png"
    picture(0).save(path)
    file = ImageFile.from_path(path)
    picture(1).save(path)
    with pytest.raises(UserError, match=r"a\.png has changed"):
        file.open()
    path.unlink()
    with pytest.raises(UserError, match=r"a\.png is not a file"):
        file.open()


def test_every_spelling_of_a_file_gives_one_image(tmp_path):
    data = saved(picture(0))
    path = tmp_path / "my photos" / "a.png"
    path.parent.mkdir()
    path.write_bytes(data)
    (tmp_path / "blob").write_bytes(b"123" + data + b"456")
    expected = ImageFile.from_bytes(data)
    encoded = base64.b64encode(data).decode()
    on_disk = ["my photos/a.png", " my photos\\a.png", str(path), path, path.as_uri()]
    on_disk += [{"bytes": None, "path": str(path)}, {"bytes": data, "path": "my photos/a.png"}]
    inline = [data, encoded, f"data:image/png;base64,{encoded}", base64.encodebytes(data).decode()]
    inline += [base64.urlsafe_b64encode(data).decode().rstrip("="), {"bytes": encoded}]
    inline += [{"bytes": data, "path": "gone.png"}]
    inline += [ImageFile(expected.digest, (40, 24), "", str(tmp_path / "blob"), None, 3, len(data))]
    for values, reference in ((on_disk, str(path)), (inline, f"data:image/png;base64,{encoded}")):
        for value in values:
            file = ImageFile.from_value(value, tmp_path)
            assert (file, file.read(), file.reference()) == (expected, data, reference)


@pytest.mark.parametrize("value", [5, [], {"a": 1}, "data:image/png;base64,#", "data:image/png,a"])
def test_a_value_that_is_no_image_is_refused(value):
    with pytest.raises(BadRecord, match="base64"):
        ImageFile.from_value(value)


@pytest.fixture
def site(monkeypatch):
    """The address of a server on this machine, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moved = {"/moved": "/a%20b.png", "/to-ftp": f"ftp://{self.headers['Host']}/a.png"}
            self.send_response(302 if self.path in moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moved.get(self.path, ""))
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/page" else saved(picture(0)))

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_url_is_fetched_only_when_allowed_and_only_once(site, tmp_path):
    address, asked = site
    with pytest.raises(BadRecord, match="--allow_image_urls"):
        ImageFile.from_value(f"{address}/a b.png")
    assert not asked
    for path in ("/a b.png", "/a b.png", "/moved"):
        file = ImageFile.from_value(address + path, downloads=tmp_path / "kept")
        assert np.array_equal(file.open(), picture(0))
    assert asked == ["/a%20b.png", "/moved", "/a%20b.png"]


def test_a_url_that_gives_no_image_within_the_limits_is_named_and_not_kept(
    site, tmp_path, monkeypatch
):
    address, _ = site
    for path, cause in [("/gone", "404"), ("/page", "none of JPEG"), ("/to-ftp", "302")]:
        with pytest.raises(BadRecord, match=f"{path} .*{cause}"):
            ImageFile.from_value(address + path, downloads=tmp_path)
    with pytest.raises(BadRecord, match="not an http or https URL"):
        ImageFile.from_value(address.replace("http", "ftp"), downloads=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(BadRecord, match="takes over 60 seconds"):
        patch.setattr(image_files.time, "monotonic", iter(range(0, 10**6, 100)).__next__)
        ImageFile.from_value(f"{address}/a.png", downloads=tmp_path)
    monkeypatch.setattr(image_files, "MAX_FILE_BYTES", 100)
    with pytest.raises(BadRecord, match="over the limit"):
        image_files._download(f"{address}/a.png")
    assert not list(tmp_path.iterdir())
