import cv2
import numpy as np
import pytest

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import find_sequences
from siamfast_testing.scenes import Scene


def test_mot_sequences_are_found_in_a_directory_tree(write_sequence):
    scene = Scene(96, 64, 2)
    write_sequence(scene, 3, "b")
    directory = write_sequence(scene, 3, "a")
    (directory / "seqinfo.ini").write_text("[Sequence]\nframeRate=7\n")
    first, second = find_sequences(directory.parent)
    assert [(first.name, first.fps), (second.name, second.fps)] == [("a", 7), ("b", 25)]
    assert find_sequences(directory) == [first]
    np.testing.assert_array_equal(list(first.read_frames()), list(scene.render_frames(3)))
    np.testing.assert_array_equal(first.labels.group_by_frame()[2].boxes, scene.get_boxes(2))


def test_got10k_layout_is_parsed(tmp_path):
    for frame_number in (1, 2, 3):
        cv2.imwrite(str(tmp_path / f"{frame_number:08}.jpg"), np.zeros((40, 40, 3), np.uint8))
    (tmp_path / "groundtruth.txt").write_text("1.0,2.0,10.0,20.0\n0,0,0,0\n3,4,10,20\n")
    (tmp_path / "absence.label").write_text("0\n1\n0\n")
    (tmp_path / "cover.label").write_text("8\n0\n2\n")
    [sequence] = find_sequences(tmp_path)
    assert sequence.labels.frames.tolist() == [0, 2]
    assert sequence.labels.boxes.tolist() == [[1, 2, 11, 22], [3, 4, 13, 24]]
    assert sequence.labels.visibility.tolist() == [1, 0.25]
    assert len(list(sequence.read_frames())) == 3


def test_directory_without_labels_is_rejected(tmp_path):
    with pytest.raises(InvalidInput, match=r"gt/gt\.txt"):
        find_sequences(tmp_path)


def test_mot15_sequence_is_parsed(shared_data):
    [sequence] = find_sequences(shared_data / "eval" / "TUD-Stadtmitte")
    assert next(sequence.read_frames()).shape == (480, 640, 3)
    assert sequence.labels.boxes[0] == pytest.approx([87, 98, 148.08, 316.56])
    assert (sequence.labels.visibility == 1).all()
