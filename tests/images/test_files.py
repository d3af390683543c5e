"""Images as people save and send them, and those that cannot be read."""

import base64
import io
import os

import numpy as np
import pytest
from PIL import Image

from batchspec.requests.image_files import ImageFile
from tests.decoding.models import tokens
from tests.images.test_decoding import NEW, answers, decoder_for, run
from tests.images.tiny import CHATS, FIRST, chat, picture

PAGE = Image.fromarray(np.kron(np.eye(2, 3, dtype=np.uint8), np.full((16, 16), 255, np.uint8))).convert("RGB")


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that is held upright writes it
    return saved(PAGE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


def ink_on_nothing():
    ink = Image.new("RGBA", PAGE.size, "black")
    ink.putalpha(PAGE.convert("L").point(lambda value: 255 - value))
    return ink


FORMS = {
    "rotated": rotated,
    "alpha": lambda: saved(ink_on_nothing()),
    "grey with alpha": lambda: saved(ink_on_nothing().convert("LA")),
    "palette": lambda: saved(PAGE.quantize(4), "GIF"),
    "transparent palette": lambda: saved(ink_on_nothing().quantize(4)),
    "cmyk": lambda: saved(PAGE.convert("CMYK"), "JPEG", quality=95),
    "one bit": lambda: saved(PAGE.convert("1"), "TIFF"),
    "16 bits": lambda: saved(Image.fromarray(np.asarray(PAGE.convert("L")).astype(np.uint16) * 250 + 1000)),
    "16 bits, raw": lambda: saved(Image.fromarray(np.asarray(PAGE.convert("L")) * np.uint16(250)), "PPM"),
    "webp": lambda: saved(PAGE, "WEBP", lossless=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_page_looks_the_same_however_it_is_saved(form):
    for source in (FORMS[form](), Image.open(io.BytesIO(FORMS[form]()))):
        found = ImageFile.of({"image": source}, 1).read()
        assert (found.mode, found.size) == ("RGB", PAGE.size)
        assert np.abs(np.asarray(found).astype(int) - np.asarray(PAGE)).mean() < 5


def test_every_way_to_name_an_image(tmp_path):
    FIRST.save(path := tmp_path / "ünï code.png")
    data = base64.b64encode(saved(FIRST)).decode()
    url = f"data:image/png;base64,{data}"
    parts = [
        {"type": "image", key: value} for key, value in [("image", path), ("path", str(path)), ("url", url)]
    ]
    parts += [
        {"type": "image", "base64": data},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    ]
    chats = [[{"role": "user", "content": [part, CHATS[0][0]["content"][1]]}] for part in parts]
    assert tokens(decoder_for("llava", None).generate(chats, **NEW)) == answers("llava")[:1] * len(parts)


def test_a_bad_image_is_refused_by_name_when_it_is_added(tmp_path):
    whole = saved(picture(1, (200, 200)))
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "words.png").write_text("no image")
    Image.new("1", (10_000, 10_000)).save(tmp_path / "huge.png")
    PAGE.save(tmp_path / "fax.tiff", save_all=True, append_images=[PAGE])
    os.mkfifo(tmp_path / "pipe.png")
    causes = {"none.png": "No such file", "cut.png": "truncated", "words.png": "not one of JPEG"}
    causes |= {"huge.png": "10,000 by 10,000 pixels", "fax.tiff": "2 pages", "pipe.png": "not a file"}
    bad = [
        ({"image": tmp_path / name}, f"{name} cannot be read: .*{cause}") for name, cause in causes.items()
    ]
    bad += [({"url": "https://example.invalid/a.png"}, "is a URL, and batchspec fetches none")]
    bad += [
        ({"url": "data:image/png;base64,abcde"}, "image 1 is not valid base64"),
        ({}, "must be a PIL image"),
    ]
    bad += [
        ({"type": kind, kind: "a.mp4"}, "video and audio are not supported") for kind in ("video", "audio")
    ]
    with decoder_for("llava", None).engine() as engine:
        for part, message in bad:
            with pytest.raises(ValueError, match=message):
                engine.add([{"role": "user", "content": [{"type": "image", **part}]}])
        assert not engine.num_unfinished


@pytest.mark.parametrize("change", [os.remove, picture(9).save], ids=["removed", "replaced"])
def test_a_file_that_changes_while_its_row_waits_fails_that_row_alone(change, tmp_path):
    FIRST.save(path := tmp_path / "page.png")
    with decoder_for("llava", None).engine(**NEW) as engine:
        for prompt in [*CHATS * 2, chat("first ", path), CHATS[0]]:
            engine.add(prompt)
        change(path)
        results = run(engine)
    failed = results.pop(10)
    assert failed.finish_reason == "error" and "page.png" in failed.error
    assert tokens(results) == answers("llava") * 2 + answers("llava")[:1]
