import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences.mot import format_mot, read_mot
from siamfast_core.sequences.replay import replay_detections
from siamfast_core.types import NO_CLASS, TargetState, TrackResult

VALID_ROWS = "1,7,11.5,21,30,40,1,3,0.25\n3,8,101,51,10.25,20,0,1,1\n"
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\n"


@pytest.fixture
def read_labels(tmp_path):
    def read_labels(text):
        path = tmp_path / "rows.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_mot(path)

    return read_labels


@pytest.mark.parametrize(
    "text",
    [
        VALID_ROWS,
        HEADER + VALID_ROWS,
        "Camera 3, north gate\n\n" + HEADER + VALID_ROWS,
        HEADER + VALID_ROWS.replace("\n", "\n" + HEADER, 1),
        "\ufeff" + VALID_ROWS.replace("\n", "\r\n"),
        VALID_ROWS.replace("\n", "\n\n,,,,\n"),
        VALID_ROWS.replace("\n", ",\n"),
        VALID_ROWS.replace(",", ", "),
        VALID_ROWS.replace(",", "   "),
        VALID_ROWS.replace(",", "\t"),
        VALID_ROWS.replace(",", ";").replace(".", ","),
        VALID_ROWS.replace("11.5", '"11,5"').replace("1,7,", "1.000e+00,7.0,"),
    ],
)
def test_format_variants_parse_identically(read_labels, text):
    labels = read_labels(text)
    assert labels.frames.tolist() == [0, 2]
    assert labels.ids.tolist() == [7, 8]
    assert labels.boxes.tolist() == [[10.5, 20, 40.5, 60], [100, 50, 110.25, 70]]
    assert labels.evaluated_mask.tolist() == [True, False]
    assert labels.class_ids.tolist() == [3, 1]
    assert labels.visibility.tolist() == [0.25, 1]


def test_world_coordinates_are_not_class_and_visibility(read_labels):
    labels = read_labels("1,1,88,99,61,218,1,4.4852,0.3,0\n")
    assert (labels.class_ids[0], labels.visibility[0]) == (NO_CLASS, 1)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (VALID_ROWS + "4,1,2,oops,4,5,1,1,1\n", "line 3: 'oops' is not a number"),
        (VALID_ROWS + "4,1,2,nan,4,5,1,1,1\n", "line 3: 'nan' is not a number"),
        (VALID_ROWS + "4,1,2,3,4,5\n", "line 3: 6 values, but line 1 has 9"),
        ("10,20,30,40\n", "line 1: expected frame, id"),
        ("0,1,2,3,4,5\n", "line 1: the frame must be an integer >= 1"),
        ("1,1.5,2,3,4,5\n", "line 1: the id must be an integer"),
        ("frame,id,x1,y1,x2,y2\n1,1,2,3,4,5\n", "column 5 is 'x2'"),
        ("id,frame,x,y,w,h\n1,1,2,3,4,5\n", "column 1 is 'id'"),
        ('1,1,"1,519",3.5,4,5\n', "line 1: '1,519' may have a thousands separator"),
        ("1;1;1.519;3,5;4;5\n", "line 1: '1.519' may have a thousands separator"),
        ("just a note\n", "holds no rows"),
        (VALID_ROWS.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_error_names_the_cause(read_labels, text, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        read_labels(text)


@given(
    st.integers(0, 10**6),
    st.integers(0, 2**63 - 1),
    st.tuples(st.floats(-500, 4000), st.floats(-500, 4000), st.floats(1, 900), st.floats(1, 900)),
)
def test_tracked_rows_round_trip_and_lost_rows_are_omitted(tmp_path_factory, frame, target_id, box):
    x, y, width, height = box
    boxes = np.array([[x, y, x + width, y + height], [0, 0, 5, 5]], np.float32)
    states = np.array([TargetState.TRACKED, TargetState.LOST], np.uint8)
    result = TrackResult(
        frame, np.array([target_id, -5]), boxes, np.ones(2), states, np.array([3, 1])
    )
    path = tmp_path_factory.getbasetemp() / "round-trip.txt"
    path.write_text(format_mot(result))
    labels = read_mot(path)
    assert [*labels.frames, *labels.ids, *labels.class_ids] == [frame, target_id, -1]
    np.testing.assert_allclose(labels.boxes, boxes[:1], atol=0.02)


def test_replay_distinguishes_empty_detections_from_no_detector_run(read_labels):
    replayed = replay_detections(read_labels(VALID_ROWS), every=2, delay=1)
    outputs = [next(replayed) for _ in range(6)]
    assert outputs[0::2] == [None] * 3
    assert [(detections.frame_id, len(detections.boxes)) for detections in outputs[1::2]] == [
        (0, 1),
        (2, 1),
        (4, 0),
    ]
