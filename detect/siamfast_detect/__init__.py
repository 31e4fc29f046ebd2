"""A detector for `track_video`: a Hugging Face object-detection model, from the hub or disk."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.utils.logging import set_tqdm_hook

from siamfast_core.devices import select_device
from siamfast_core.errors import InvalidInput
from siamfast_core.types import Detections, Pixels

__all__ = ["DEFAULT_MODEL", "Detector"]

DEFAULT_MODEL = "facebook/detr-resnet-50"
MIN_SCORE = 0.25


@contextmanager
def _silence_loading() -> Iterator[None]:
    """Hide the load report and its progress bar. A download still shows its progress."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        previous_hook = set_tqdm_hook(
            lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
        )
        stack.callback(set_tqdm_hook, previous_hook)
        yield


class Detector:
    """A callable from a BGR image to `Detections`. Thread-safe: inference is serialized."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        classes: Iterable[str] | None = None,
        device: str = "auto",
    ) -> None:
        """Load a model.

        Args:
            model: A model id on the Hugging Face hub, or a directory.
            classes: The names of the classes to keep, in any case. By default, all.
            device: `auto`, or a torch device such as `cpu` or `cuda:0`.

        Raises:
            InvalidInput: The model cannot be loaded, or lacks one of `classes`.
        """
        if device == "auto":
            device = str(select_device(device))
        try:
            with _silence_loading():
                self._processor = AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
                # The default is the checkpoint's dtype. In bf16, boxes are off by several pixels.
                self._model, report = AutoModelForObjectDetection.from_pretrained(
                    model, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
                )
            self._model.to(device)
        except (OSError, ValueError, ImportError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InvalidInput(f"cannot load the detector {model}: {reason}") from None
        if (
            missing_parameters := set(report["missing_keys"])
            & dict(self._model.named_parameters()).keys()
        ):
            raise InvalidInput(
                f"cannot load the detector {model}: its checkpoint lacks {len(missing_parameters)} "
                f"parameters, such as {min(missing_parameters)}"
            )
        self.class_names: dict[int, str] = dict(self._model.config.id2label)
        names = {name.lower() for name in self.class_names.values()} - {"n/a"}
        selected_names = names if classes is None else {name.lower() for name in classes}
        if unknown_names := selected_names - names:
            raise InvalidInput(
                f"{model} has no class {min(unknown_names)!r}; it has {', '.join(sorted(names))}"
            )
        self._selected_class_ids = [
            class_id
            for class_id, name in self.class_names.items()
            if name.lower() in selected_names
        ]
        self._inference_lock = threading.Lock()

    @torch.inference_mode()
    def __call__(self, image: Pixels) -> Detections:
        """Detect objects.

        Args:
            image: (H, W, 3) uint8 BGR.

        Returns:
            The detections of the selected classes that score above `MIN_SCORE`.
        """
        with self._inference_lock:
            inputs = self._processor(
                images=np.ascontiguousarray(image[..., ::-1]), return_tensors="pt"
            )
            outputs = self._model(**inputs.to(self._model.device))
        [predictions] = self._processor.post_process_object_detection(
            outputs, threshold=MIN_SCORE, target_sizes=[image.shape[:2]]
        )
        boxes, scores, labels = (
            predictions[name].cpu().numpy() for name in ("boxes", "scores", "labels")
        )
        keep_mask = np.isin(labels, self._selected_class_ids)
        return Detections(boxes[keep_mask], scores[keep_mask], labels[keep_mask])
