"""NanoTrack v3 on ONNX Runtime, with the interface of OpenCV's trackers."""

import cv2
import numpy as np
import onnx

from siamfast_core.types import Pixels
from siamfast_model.runtime.backends.onnx.onnx_runtime import onnxruntime

TEMPLATE_PX, SEARCH_PX, GRID_SIZE, STRIDE_PX = 127, 255, 15, 16
WINDOW_INFLUENCE, PENALTY_K, SIZE_UPDATE_RATE = 0.455, 0.138, 0.348
MIN_SIDE_PX = 10
_GRID_OFFSETS_PX = (np.arange(GRID_SIZE) - GRID_SIZE // 2) * STRIDE_PX
_GRID = np.stack(np.meshgrid(_GRID_OFFSETS_PX, _GRID_OFFSETS_PX)).reshape(2, -1)
_WINDOW = np.outer(np.hanning(GRID_SIZE), np.hanning(GRID_SIZE)).ravel()


class NanoTrack3Sessions:
    """The inference sessions, shared by all targets."""

    def __init__(self, backbone: str, head: str, thread_count: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        self.backbone = onnxruntime.InferenceSession(backbone, options)
        self.head = onnxruntime.InferenceSession(head, options)
        # The file's input has the search region's size. The template needs dynamic dimensions.
        model = onnx.load(backbone)
        for value in (*model.graph.input, *model.graph.output):
            for dimension in value.type.tensor_type.shape.dim[2:]:
                dimension.dim_param = value.name
        del model.graph.value_info[:]
        self.template_backbone = onnxruntime.InferenceSession(model.SerializeToString(), options)


def _compute_context_size(sizes: np.ndarray) -> np.ndarray:
    return np.sqrt((sizes + sizes.mean(0)).prod(0))


class NanoTrack3:
    def __init__(self, sessions: NanoTrack3Sessions) -> None:
        self._sessions, self._score = sessions, 1.0

    def init(self, image: Pixels, box: list[int]) -> None:
        self._size = np.array(box[2:], np.float64).clip(1)
        self._center = box[:2] + (self._size - 1) / 2
        self._border_color = cv2.mean(image)[:3]
        crop = self._crop_image(image, _compute_context_size(self._size) / TEMPLATE_PX, TEMPLATE_PX)
        [self._template] = self._sessions.template_backbone.run(None, {"input": crop})

    def update(self, image: Pixels) -> tuple[bool, list[float]]:
        scale = _compute_context_size(self._size) / TEMPLATE_PX
        [features] = self._sessions.backbone.run(
            None, {"input": self._crop_image(image, scale, SEARCH_PX)}
        )
        logits, distances = self._sessions.head.run(
            None, {"input1": self._template, "input2": features}
        )
        scores = 1 / (1 + np.exp((logits[0, 0] - logits[0, 1]).ravel()))
        left_top, right_bottom = distances.reshape(2, 2, -1)
        sizes = (left_top + right_bottom) * scale
        scale_change = _compute_context_size(sizes) / _compute_context_size(self._size)
        aspect_change = sizes[0] / sizes[1] * self._size[1] / self._size[0]
        penalty = np.exp(
            PENALTY_K * (1 - np.exp(np.abs(np.log(scale_change)) + np.abs(np.log(aspect_change))))
        )
        best_index = (
            penalty * scores * (1 - WINDOW_INFLUENCE) + _WINDOW * WINDOW_INFLUENCE
        ).argmax()
        self._score, frame_size = float(scores[best_index]), image.shape[1::-1]
        self._center = np.clip(
            self._center + (_GRID + (right_bottom - left_top) / 2)[:, best_index] * scale,
            0,
            frame_size,
        )
        update_rate = penalty[best_index] * self._score * SIZE_UPDATE_RATE
        self._size = np.clip(
            self._size + (sizes[:, best_index] - self._size) * update_rate, MIN_SIDE_PX, frame_size
        )
        return True, [*(self._center - (self._size - 1) / 2), *self._size]

    def getTrackingScore(self) -> float:
        return self._score

    def _crop_image(self, image: Pixels, scale: np.ndarray, side_px: int) -> np.ndarray:
        matrix = np.column_stack([scale * np.eye(2), self._center - scale * (side_px - 1) / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crop = cv2.warpAffine(
            image, matrix, (side_px, side_px), flags=flags, borderValue=self._border_color
        )
        return crop.transpose(2, 0, 1)[None].astype(np.float32, order="C")
