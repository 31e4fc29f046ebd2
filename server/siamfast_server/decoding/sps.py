"""The picture size that an H.264 or H.265 packet declares, read before a decoder allocates it."""

from itertools import islice

from siamfast_core.errors import InvalidInput
from siamfast_core.video.bitstream import (
    MAX_SPS_BYTES,
    SPS_PATTERNS,
    SequenceParameterSet,
    parse_sps,
)

MAX_SPS_COUNT = 16


def parse_sequence_parameter_sets(codec: str, data: bytes) -> list[SequenceParameterSet]:
    matches = islice(SPS_PATTERNS[codec].finditer(data), MAX_SPS_COUNT + 1)
    starts = [match.end() for match in matches]
    if len(starts) > MAX_SPS_COUNT:
        raise InvalidInput(f"a packet has more than {MAX_SPS_COUNT} sequence parameter sets")
    try:
        return [parse_sps(codec, data[start : start + MAX_SPS_BYTES]) for start in starts]
    except ValueError as error:
        raise InvalidInput(f"the packet's sequence parameter set is damaged: {error}") from None
