import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as PilImage

from siamfast_core.errors import InvalidInput
from siamfast_core.images import to_bgr

BGR = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (65, 47))
GRAY = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)


def encode_image(image_format, mode="RGB", **options):
    file = io.BytesIO()
    PilImage.fromarray(BGR[..., ::-1]).convert(mode).save(file, image_format, **options)
    return file.getvalue()


def decode_with_opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


def test_a_bgr_array_is_not_copied():
    assert to_bgr(BGR) is BGR


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (GRAY, np.dstack([GRAY] * 3)),
        (GRAY[..., None], np.dstack([GRAY] * 3)),
        (np.dstack([BGR, GRAY]), BGR),
        (BGR[::-2, 3:40], BGR[::-2, 3:40]),
        (np.asfortranarray(BGR), BGR),
    ],
)
def test_arrays_become_contiguous_bgr(image, expected):
    pixels = to_bgr(image)
    assert pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, expected)


FILES = {
    "jpeg": encode_image("JPEG"),
    "gray jpeg": encode_image("JPEG", "L"),
    "progressive jpeg": encode_image("JPEG", progressive=True),
    "cmyk jpeg": encode_image("JPEG", "CMYK"),
    "padded jpeg": encode_image("JPEG")[:-2] + bytes(40) + b"\xff\xd9",
    "palette png": encode_image("PNG", "P"),
    "alpha png": encode_image("PNG", "RGBA"),
    "16-bit png": cv2.imencode(".png", BGR.astype(np.uint16) * 257)[1].tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_decode_as_opencv_reads_them(name):
    np.testing.assert_allclose(to_bgr(FILES[name]), decode_with_opencv(FILES[name]), atol=3)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, endian):
    exif = PilImage.Exif()
    exif.endian = endian
    exif[0x010F], exif[0x0112] = "maker", orientation
    data = encode_image("JPEG", exif=exif)
    np.testing.assert_allclose(to_bgr(data), decode_with_opencv(data), atol=3)


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (None, "got None"),
        ("frame.jpg", "got str"),
        (BGR.astype(np.float32), "uint8"),
        (BGR.transpose(2, 0, 1), "shape"),
        (BGR.ravel(), "shape"),
        (BGR[:0], "sides"),
        (np.zeros((1, 20000), np.uint8), "sides"),
        (b"", "not a JPEG or PNG"),
        (b"garbage" * 9, "not a JPEG or PNG"),
        (FILES["jpeg"][:30], "damaged"),
        (FILES["jpeg"][:-100], "truncated"),
        (FILES["alpha png"][:-100], "truncated"),
        (FILES["progressive jpeg"][:-2] + b"\xff\xda" * 200, "scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_error_names_the_cause(image, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        to_bgr(image)


@pytest.mark.parametrize(
    ("name", "prefix", "layout"),
    [("jpeg", b"\xff\xc0\0\x11\x08", ">HH"), ("alpha png", b"IHDR", ">II")],
)
def test_declared_size_over_max_pixels_is_rejected(name, prefix, layout):
    data = bytearray(FILES[name])
    struct.pack_into(layout, data, data.index(prefix) + len(prefix), 30000, 30000)
    with pytest.raises(InvalidInput, match="30000x30000 frame is over the limit"):
        to_bgr(bytes(data))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(sorted(FILES)),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=6),
)
def test_corrupted_file_is_decoded_or_rejected(name, edits):
    data = bytearray(FILES[name])
    for position, value in edits:
        data[position % len(data)] = value
    try:
        pixels = to_bgr(bytes(data), max_pixels=100_000)
    except InvalidInput:
        return
    assert pixels.shape[2] == 3 and pixels.size <= 300_000


@pytest.mark.parametrize(
    ("marker", "offset", "replacement"),
    [(b"\xff\xda", 11, b"\0\0\0"), (b"JFIF\0", 5, b"\x09\x07")],
    ids=["zeroed scan parameters", "unknown JFIF revision"],
)
def test_nonconforming_camera_jpeg_decodes_like_the_original(marker, offset, replacement):
    image = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    original = cv2.imencode(".jpg", image)[1].tobytes()
    start = original.index(marker) + offset
    modified = original[:start] + replacement + original[start + len(replacement) :]
    assert modified != original and np.array_equal(to_bgr(modified), to_bgr(original))
