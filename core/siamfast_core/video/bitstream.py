"""The few fields of H.264 and H.265 headers that are needed without decoding."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

START_CODE = b"\0\0\1"
ANNEX_B_PREFIXES = (START_CODE, b"\0" + START_CODE)
MAX_SPS_BYTES = 1024
MAX_HEADER_UNITS = 64
"""NAL units that are inspected before a packet's first slice."""
REFRESH_INTERVALS = 2
"""Intra refresh periods to decode before a frame is used. After one, x264 may leave errors."""
_SLICE_HEADER_BYTES = 32
_H264_IDR, _H264_SPS, _H264_PPS = 5, 7, 8
_HEVC_VPS, _HEVC_SPS, _HEVC_PPS, _HEVC_PREFIX_SEI = 32, 33, 34, 39
_RECOVERY_POINT_SEI = b"\6"
_SLICE_TYPES = {"h264": range(1, 6), "hevc": range(32)}
_NON_PICTURE_TYPES = {"h264": range(6, 13), "hevc": range(32, 41)}
_PARAMETER_SET_TYPES = {"h264": (_H264_SPS, _H264_PPS), "hevc": (_HEVC_VPS, _HEVC_SPS, _HEVC_PPS)}
_H264_PROFILES_WITH_CHROMA = {44, 83, 86, 100, 110, 118, 122, 128, 138, 144, 244}
_SAMPLES_PER_PIXEL = (1.5, 1.5, 2, 3)
SPS_PATTERNS = {
    "h264": re.compile(rb"\x00\x00\x01[\x07\x27\x47\x67]"),
    "hevc": re.compile(rb"\x00\x00\x01\x42[\x00-\x07]"),
}


class SequenceParameterSet(NamedTuple):
    id: int
    width: int
    height: int
    bytes_per_pixel: float
    has_color_planes: bool = False
    frame_num_bits: int = 0
    allows_frame_num_gaps: bool = True
    allows_fields: bool = False


class PictureHeader(NamedTuple):
    has_picture: bool = True
    is_reference: bool = True
    is_intra: bool = False
    is_idr: bool = False
    """No later picture in decoding order refers to an earlier one."""
    is_second_field: bool = False
    follows_gap: bool = False
    """A reference picture is missing before it."""
    is_leading: bool = False
    """It follows an open GOP's keyframe in decoding order, and is displayed before it."""


UNREADABLE_HEADER = PictureHeader()


class _BitReader:
    def __init__(self, escaped: bytes) -> None:
        data = escaped.replace(b"\0\0\3", b"\0\0")
        self._value, self._remaining_bits = int.from_bytes(data), 8 * len(data)

    def read_bits(self, count: int) -> int:
        self._remaining_bits -= count
        if self._remaining_bits < 0:
            raise ValueError("the NAL unit is truncated")
        return self._value >> self._remaining_bits & ((1 << count) - 1)

    def read_unsigned(self, max_value: int = 2**32) -> int:
        """Read an unsigned Exp-Golomb code."""
        zero_count = 0
        while not self.read_bits(1):
            zero_count += 1
        if (value := (1 << zero_count) - 1 + self.read_bits(zero_count)) > max_value:
            raise ValueError(f"an Exp-Golomb value must be <= {max_value}, got {value}")
        return value

    def read_signed(self) -> int:
        value = self.read_unsigned()
        return (value + 1) // 2 if value % 2 else -value // 2


class HeaderParser:
    """Reads one stream's Annex B packets in decoding order, and keeps its parameter sets."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._parameter_sets: dict[tuple[int, int], bytes] = {}
        """By NAL unit type and id."""
        self._sps: SequenceParameterSet | None = None
        self._packet_set_keys: set[tuple[int, int]] = set()
        self._first_field: tuple[int, int] | None = None
        """The `frame_num` and `bottom_field_flag` of the last packet, if it is unpaired."""
        self._reference_frame_num: int | None = None
        self._follows_open_keyframe = False
        """Only B-pictures have been parsed since an intra picture that is not an IDR."""

    def parse_packet(self, data: bytes) -> PictureHeader:
        self._packet_set_keys = set()
        first_field, self._first_field = self._first_field, None
        unit_types = []
        for unit_type, start, end in _iterate_header_units(self._codec, data):
            unit_types.append(unit_type)
            with suppress(ValueError):
                if unit_type in _PARAMETER_SET_TYPES[self._codec]:
                    self._store_parameter_set(unit_type, data[start:end])
                elif unit_type in _SLICE_TYPES["hevc"] and self._codec == "hevc":
                    is_sublayer_non_reference = unit_type < 16 and unit_type % 2 == 0
                    return PictureHeader(
                        is_reference=not is_sublayer_non_reference,
                        is_intra=16 <= unit_type <= 23,
                        is_idr=unit_type in (19, 20),
                        is_leading=6 <= unit_type <= 9,
                    )
                elif unit_type in _SLICE_TYPES[self._codec]:
                    return self._parse_h264_slice(_BitReader(data[start:end]), first_field)
        is_metadata = 0 < len(unit_types) < MAX_HEADER_UNITS and all(
            unit_type in _NON_PICTURE_TYPES[self._codec] for unit_type in unit_types
        )
        if is_metadata:
            self._first_field = first_field
        else:
            self._follows_open_keyframe = False
        return PictureHeader(has_picture=not is_metadata)

    @property
    def has_parameter_sets(self) -> bool:
        """Whether the last packet held any."""
        return bool(self._packet_set_keys)

    def get_missing_parameter_sets(self) -> bytes:
        """Return the prefix that gives the last packet every parameter set of the stream."""
        if self._packet_set_keys == self._parameter_sets.keys():
            return b""
        return b"".join(
            b"\0" + START_CODE + unit for _, unit in sorted(self._parameter_sets.items())
        )

    def _store_parameter_set(self, unit_type: int, unit: bytes) -> None:
        is_base_layer = self._codec == "h264" or not int.from_bytes(unit[:2]) & 0x1F8
        if len(unit) > 4 * MAX_SPS_BYTES or not is_base_layer:
            return
        payload = unit[1 if self._codec == "h264" else 2 :][:MAX_SPS_BYTES]
        if unit_type in (_H264_SPS, _HEVC_SPS):
            self._sps = parse_sps(self._codec, payload)
            set_id = self._sps.id
        elif unit_type == _HEVC_VPS:
            set_id = _BitReader(payload).read_bits(4)
        else:
            set_id = _BitReader(payload).read_unsigned(255)
        self._parameter_sets[unit_type, set_id] = unit.rstrip(b"\0")
        self._packet_set_keys.add((unit_type, set_id))

    def _parse_h264_slice(
        self, bits: _BitReader, first_field: tuple[int, int] | None
    ) -> PictureHeader:
        """Section 7.3.3 of the standard."""
        is_reference, is_idr = bits.read_bits(3) > 0, bits.read_bits(5) == _H264_IDR
        bits.read_unsigned()
        slice_type = bits.read_unsigned(9) % 5
        is_intra, is_b_slice = slice_type in (2, 4), slice_type == 1
        bits.read_unsigned(255)
        if (sps := self._sps) is None:
            return PictureHeader(True, is_reference, is_intra, is_idr)
        bits.read_bits(2 * sps.has_color_planes)
        frame_num, is_second_field = bits.read_bits(sps.frame_num_bits), False
        if sps.allows_fields and bits.read_bits(1):
            is_bottom = bits.read_bits(1)
            is_second_field = first_field == (frame_num, 1 - is_bottom)
            self._first_field = None if is_second_field else (frame_num, is_bottom)
        previous_frame_num = self._reference_frame_num
        follows_gap = (
            previous_frame_num is not None
            and not (is_intra or sps.allows_frame_num_gaps)
            and (frame_num - previous_frame_num) % (1 << sps.frame_num_bits) > 1
        )
        if is_reference:
            self._reference_frame_num = frame_num
        if not (is_b_slice or is_second_field):
            self._follows_open_keyframe = is_intra and not is_idr
        is_leading = is_b_slice and self._follows_open_keyframe
        return PictureHeader(
            True, is_reference, is_intra, is_idr, is_second_field, follows_gap, is_leading
        )


def _iterate_header_units(codec: str, data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the type, start and end of each NAL unit, up to the header of the first slice."""
    position = data.find(START_CODE)
    for _ in range(MAX_HEADER_UNITS):
        start = position + len(START_CODE)
        if position < 0 or start >= len(data):
            return
        unit_type = data[start] & 31 if codec == "h264" else data[start] >> 1
        if unit_type in _SLICE_TYPES[codec]:
            yield unit_type, start, start + _SLICE_HEADER_BYTES
            return
        position = data.find(START_CODE, start)
        yield unit_type, start, len(data) if position < 0 else position


def strip_hevc_sei(data: bytes) -> bytes:
    """Remove the SEI messages before the first slice, except recovery points."""
    parts, position = [], 0
    for unit_type, start, end in _iterate_header_units("hevc", data):
        if unit_type == _HEVC_PREFIX_SEI and data[start + 2 : start + 3] != _RECOVERY_POINT_SEI:
            parts.append(data[position : start - len(START_CODE)])
            position = end
    return b"".join([*parts, data[position:]])


def is_length_prefixed(data: bytes) -> bool:
    """Return whether the NAL units have 4-byte length prefixes (AVCC or HVCC), as in MP4."""
    position = 0
    for _ in range(4 * MAX_HEADER_UNITS):
        position += 4 + (length := int.from_bytes(data[position : position + 4]))
        if length < 2 or position >= len(data):
            break
    return position == len(data) > 4


def has_valid_sps(codec: str, data: bytes) -> bool:
    for match in islice(SPS_PATTERNS[codec].finditer(data), 1):
        with suppress(ValueError):
            return bool(parse_sps(codec, data[match.end() : match.end() + MAX_SPS_BYTES]))
    return False


def convert_extradata(codec: str, extradata: bytes) -> bytes:
    """Return the parameter sets of an avcC or hvcC record (ISO/IEC 14496-15), in Annex B."""
    units = []
    position = 5 if codec == "h264" else 23
    for index in range(2 if codec == "h264" else int.from_bytes(extradata[22:23])):
        if codec == "h264":
            count = int.from_bytes(extradata[position : position + 1]) & (255 if index else 31)
            position += 1
        else:
            count = int.from_bytes(extradata[position + 1 : position + 3])
            position += 3
        for _ in range(min(count, MAX_HEADER_UNITS)):
            start = position + 2
            position = start + int.from_bytes(extradata[position:start])
            units.append(START_CODE + extradata[start:position])
    return b"".join(units)


def parse_sps(codec: str, payload: bytes) -> SequenceParameterSet:
    """`payload` follows the NAL unit's header. Raises ValueError if it is invalid."""
    return (_parse_h264_sps if codec == "h264" else _parse_hevc_sps)(_BitReader(payload))


def _parse_h264_sps(bits: _BitReader) -> SequenceParameterSet:
    """Section 7.3.2.1.1 of the standard."""
    profile, chroma, extra_depth, has_color_planes = bits.read_bits(24) >> 16, 1, 0, False
    sps_id = bits.read_unsigned(31)
    if profile in _H264_PROFILES_WITH_CHROMA:
        chroma = bits.read_unsigned(3)
        has_color_planes = bool(bits.read_bits(chroma == 3))
        extra_depth = bits.read_unsigned() + bits.read_unsigned()
        bits.read_bits(1)
        for index in range((12 if chroma == 3 else 8) * bits.read_bits(1)):
            scale = 8
            for _ in range((16 if index < 6 else 64) * bits.read_bits(1)):
                scale = (scale + bits.read_signed()) % 256 if scale else 0
    frame_num_bits = bits.read_unsigned(12) + 4
    if (order_type := bits.read_unsigned(2)) == 0:
        bits.read_unsigned()
    elif order_type == 1:
        bits.read_bits(1)
        bits.read_signed()
        bits.read_signed()
        for _ in range(bits.read_unsigned(255)):
            bits.read_signed()
    bits.read_unsigned()
    allows_gaps = bool(bits.read_bits(1))
    width, height = 16 * (bits.read_unsigned() + 1), 16 * (bits.read_unsigned() + 1)
    allows_fields = not bits.read_bits(1)
    return SequenceParameterSet(
        sps_id,
        width,
        height * (1 + allows_fields),
        _SAMPLES_PER_PIXEL[chroma] * (1 + (extra_depth > 0)),
        has_color_planes,
        frame_num_bits,
        allows_gaps,
        allows_fields,
    )


def _parse_hevc_sps(bits: _BitReader) -> SequenceParameterSet:
    """Section 7.3.2.2 of the standard."""
    layer_count = bits.read_bits(8) >> 1 & 7
    bits.read_bits(96)
    sublayer_flags = [(bits.read_bits(1), bits.read_bits(1)) for _ in range(layer_count)]
    bits.read_bits(2 * (8 - layer_count) if layer_count else 0)
    bits.read_bits(sum(88 * profile + 8 * level for profile, level in sublayer_flags))
    sps_id = bits.read_unsigned(15)
    chroma = bits.read_unsigned(3)
    bits.read_bits(chroma == 3)
    width, height = bits.read_unsigned(), bits.read_unsigned()
    for _ in range(4 * bits.read_bits(1)):
        bits.read_unsigned()
    extra_depth = bits.read_unsigned() + bits.read_unsigned()
    bytes_per_pixel = _SAMPLES_PER_PIXEL[chroma] * (1 + (extra_depth > 0))
    return SequenceParameterSet(sps_id, width, height, bytes_per_pixel)
