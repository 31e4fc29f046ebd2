"""Every kind of frame on the wire, invalid requests, and random requests."""

import struct

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from siamfast_core.wire import result_from_proto
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    assert_same_targets,
    create_new_targets,
    create_raw_image,
    create_reference_tracker,
    encode_image,
    expect_rpc_error,
    get_boxes,
    pb,
)


def to_nv12(image):
    height, width = image.shape[:2]
    planes = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel()
    luma, chroma = planes[: width * height], planes[width * height :]
    data = np.concatenate([luma, chroma.reshape(2, -1).T.ravel()])
    return create_raw_image(data, pb.PIXEL_FORMAT_NV12, (width, height))


def to_gray(image):
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


@pytest.mark.parametrize(
    ("to_wire", "expected", "mean_error"),
    [
        (create_raw_image, IMAGE, 0),
        (lambda image: create_raw_image(image[..., ::-1], pb.PIXEL_FORMAT_RGB), IMAGE, 0),
        (
            lambda image: create_raw_image(to_gray(image), pb.PIXEL_FORMAT_GREY),
            to_gray(IMAGE)[..., None],
            0,
        ),
        (to_nv12, IMAGE, 5),
        (lambda image: pb.Image(encoded=encode_image(image, ".png")), IMAGE, 0),
        (lambda image: pb.Image(encoded=encode_image(image)), IMAGE, 5),
    ],
    ids=["bgr", "rgb", "gray", "nv12", "png", "jpeg"],
)
def test_every_format_reaches_the_engine_as_bgr(server, to_wire, expected, mean_error):
    stream, engine_images = server.open_session_stream(), []
    server.engine.before_step = lambda jobs: engine_images.append(jobs[0].image.full.pixels)
    response = stream.send_and_receive(image=to_wire(IMAGE), add_targets=create_new_targets())
    np.testing.assert_allclose(get_boxes(response), BOXES, atol=0.01)
    assert engine_images[0].shape == IMAGE.shape
    assert np.abs(engine_images[0].astype(int) - expected).mean() <= mean_error


def create_oversized_jpeg():
    data = bytearray(encode_image(SMALL_IMAGE))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 30000, 30000)
    return bytes(data)


def create_add_request(boxes, **fields):
    return {"image": create_raw_image(IMAGE), "add_targets": create_new_targets(boxes, **fields)}


INVALID_REQUESTS = [
    ({"image": {}}, "not a JPEG or PNG"),
    ({"image": {"encoded": b"garbage"}}, "not a JPEG or PNG"),
    ({"image": {"encoded": encode_image(IMAGE)[:-500]}}, "truncated"),
    ({"image": {"encoded": create_oversized_jpeg()}}, "--max-frame-pixels"),
    ({"image": create_raw_image(SMALL_IMAGE, size=(64, 49))}, "bytes"),
    ({"image": create_raw_image(SMALL_IMAGE, size=(-64, -48))}, "sides"),
    ({"image": create_raw_image(SMALL_IMAGE, pb.PIXEL_FORMAT_UNSPECIFIED)}, "format"),
    ({"image": create_raw_image(SMALL_IMAGE, pb.PIXEL_FORMAT_NV12, (63, 48))}, "even"),
    ({"image": create_raw_image(SMALL_IMAGE), "frame_id": -1}, "frame_id"),
    ({"image": create_raw_image(SMALL_IMAGE), "detections": {"boxes_px": [1, 1, 9, 9]}}, "scores"),
    ({"detections": {}}, "must come with a frame"),
    ({"add_targets": create_new_targets()}, "need the image"),
    ({"remove_ids": [99]}, "id 99"),
    ({"remove_ids": [1, 1]}, "duplicate id"),
    (create_add_request([1, 2, 30]), "four values"),
    (create_add_request([500, 500, 600, 600]), "box 0 (500, 500, 600, 600)"),
    (create_add_request([30, 30, 30, 60]), "box 0"),
    (create_add_request([30, 30, np.nan, 60]), "not finite"),
    (create_add_request([0.1, 0.1, 0.5, 0.5]), "pixels"),
    (create_add_request(BOXES, ids=[5, 5]), "duplicate id"),
    (create_add_request(BOXES, class_ids=[5]), "class_ids"),
]


def test_invalid_request_is_rejected_in_band_and_changes_nothing(server):
    stream, tracker = server.open_session_stream(), create_reference_tracker()
    stream.send_and_receive(**create_add_request(BOXES), skip_tracking=True)
    tracker.init_targets(IMAGE, BOXES)
    for request, expected in INVALID_REQUESTS:
        error = stream.send_and_receive(**request).error
        assert (error.code, expected in error.message) == (pb.ERROR_CODE_INVALID_INPUT, True), (
            expected
        )
    response = stream.send_and_receive(image=create_raw_image(SCENE.render_frame(1)))
    assert response.frame_id == 0
    assert_same_targets(result_from_proto(response), tracker.track(SCENE.render_frame(1)))
    assert server.get_metric("queued_bytes") == 0


def test_frame_after_the_maximum_frame_id_is_rejected(server):
    stream = server.open_session_stream()
    assert (
        stream.send_and_receive(
            image=create_raw_image(SMALL_IMAGE), frame_id=2**63 - 2
        ).next_frame_id
        == 2**63 - 1
    )
    assert "exhausted" in stream.send_and_receive(image=create_raw_image(SMALL_IMAGE)).error.message


def test_maximum_target_id_is_preserved(server):
    stream = server.open_session_stream()
    response = stream.send_and_receive(**create_add_request(BOXES, ids=[0, 2**63 - 1]))
    assert list(response.targets.ids) == [0, 2**63 - 1]
    assert (
        stream.send_and_receive(**create_add_request(BOXES)).error.code
        == pb.ERROR_CODE_INVALID_INPUT
    )


def test_malformed_message_ends_only_its_stream(server):
    track = server.create_channel().stream_stream("/siamfast.v1.Tracker/Track")
    first_request = pb.TrackRequest(new_session={}).SerializeToString()
    for messages in ([b"\xff\xff\xff"], [first_request, b"\xff\xff\xff"]):
        with expect_rpc_error("INVALID_ARGUMENT", "not a TrackRequest"):
            list(track(iter(messages)))
    server.wait_until_empty()


IDS = st.sampled_from([0, 1, 2, 3, -1, 2**63 - 2, 2**63 - 1, -(2**63)])
COORDINATES = st.floats(-20, 90, width=32) | st.floats(width=32)
VALID_BOX = st.tuples(st.integers(-5, 40), st.integers(-5, 30), st.integers(1, 80)).map(
    lambda box: [box[0], box[1], box[0] + box[2], box[1] + box[2]]
)
BOX_LISTS = st.lists(VALID_BOX | st.lists(COORDINATES, min_size=4, max_size=4), max_size=2)
IMAGES = st.one_of(
    st.just(create_raw_image(SMALL_IMAGE)),
    st.builds(lambda w, h: create_raw_image(IMAGE[:h, :w]), st.integers(1, 70), st.integers(1, 70)),
    st.builds(
        lambda length: pb.Image(encoded=encode_image(SMALL_IMAGE)[:length]), st.integers(0, 4000)
    ),
    st.builds(
        create_raw_image,
        st.just(SMALL_IMAGE),
        st.integers(0, 9),
        st.tuples(*[st.integers(-1, 99)] * 2),
    ),
)


@st.composite
def draw_request(draw):
    boxes, detection_boxes = draw(BOX_LISTS), draw(BOX_LISTS)
    ids = draw(st.none() | st.lists(IDS, min_size=len(boxes), max_size=len(boxes)))
    detections = pb.Detections(
        boxes_px=np.ravel(detection_boxes).tolist(),
        scores=[draw(st.just(0.9) | st.floats(width=32)) for _ in detection_boxes],
        frame_id=draw(st.none() | IDS),
    )
    optional = {
        "frame_id": IDS,
        "detections": st.just(detections),
        "add_targets": st.just(create_new_targets(boxes, ids=ids)),
        "remove_ids": st.lists(IDS, max_size=1),
        "skip_tracking": st.booleans(),
    }
    return draw(st.fixed_dictionaries({"image": IMAGES}, optional=optional))


def test_no_request_crashes_the_server_or_affects_another_session(server):
    other_session, tracker = server.open_session(), create_reference_tracker()
    for session in (other_session, tracker):
        session.init_targets(IMAGE, BOXES)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(draw_request(), min_size=1, max_size=5), st.booleans())
    def send_random_requests(requests, drop_late):
        stream = server.open_session_stream(drop_late=drop_late)
        for request in requests:
            stream.send(**request)
        for _ in requests:
            response = stream.receive()
            assert response.error.code in (0, pb.ERROR_CODE_INVALID_INPUT), response.error
            assert np.isfinite(get_boxes(response)).all()
        stream.close()

    send_random_requests()
    assert_same_targets(
        other_session.track(SCENE.render_frame(1)), tracker.track(SCENE.render_frame(1))
    )
    assert server.get_metric("engine_faults_total") == 0
    other_session.close()
    server.wait_until_empty()
