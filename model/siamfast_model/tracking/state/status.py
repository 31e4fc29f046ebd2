"""The state machine of a track's status."""

from enum import IntEnum

import numpy as np

from siamfast_core.types import Ids
from siamfast_model.structures.tracks import Mask


class Status(IntEnum):
    """Snapshots store these values."""

    TENTATIVE = 0
    """Created by a low-confidence detection. It has no id, and is not in results."""
    TRACKED = 1
    LOST = 2
    """Without a measurement for `lost_after_frames`. It is searched for around its prediction."""
    DEPARTED = 3
    """Exited the frame. It is reported as lost, and is searched for only at its exit edge."""
    RETIRED = 4


class StatusEvent(IntEnum):
    CONFIRMED = 0
    """It matched one high-confidence detection, or several low-confidence ones."""
    REIDENTIFIED = 1
    """The search accumulated the required evidence."""
    DISAPPEARED = 2
    EXITED = 3
    IN_VIEW = 4
    """Camera motion brought its position back inside the frame."""
    EXPIRED = 5


TRANSITIONS = {
    (Status.TENTATIVE, StatusEvent.CONFIRMED): Status.TRACKED,
    (Status.TENTATIVE, StatusEvent.DISAPPEARED): Status.RETIRED,
    (Status.TENTATIVE, StatusEvent.EXITED): Status.RETIRED,
    (Status.TRACKED, StatusEvent.DISAPPEARED): Status.LOST,
    (Status.TRACKED, StatusEvent.EXITED): Status.DEPARTED,
    (Status.LOST, StatusEvent.CONFIRMED): Status.TRACKED,
    (Status.LOST, StatusEvent.REIDENTIFIED): Status.TRACKED,
    (Status.LOST, StatusEvent.EXITED): Status.DEPARTED,
    (Status.DEPARTED, StatusEvent.REIDENTIFIED): Status.TRACKED,
    (Status.DEPARTED, StatusEvent.IN_VIEW): Status.LOST,
    **{(status, StatusEvent.EXPIRED): Status.RETIRED for status in Status},
}
"""Any other pair leaves the status unchanged."""
_NEXT_STATUS = np.array(
    [[TRANSITIONS.get((status, event), status) for status in Status] for event in StatusEvent],
    np.int64,
)

# NumPy compares with a plain integer several times faster than with an enum member.
TENTATIVE, TRACKED, LOST, DEPARTED, RETIRED = (status.value for status in Status)


def apply_event(event: StatusEvent, statuses: Ids, mask: Mask) -> None:
    """Apply `event` in place to the `statuses` in `mask`."""
    statuses[mask] = _NEXT_STATUS[event.value][statuses[mask]]
