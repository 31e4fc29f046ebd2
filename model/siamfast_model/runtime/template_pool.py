"""Slot allocation for templates. Sessions hold slot indices, and templates stay on the device.

A slot is written once, by the step that allocates it, and is freed when no lease refers to it.
A failed step therefore changes no session, and an old state stays valid while it is referenced.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from siamfast_core.types import Ids

BLANK_SLOT = 0
"""Holds a template of zeros."""
SCRATCH_SLOT = 1
"""Receives discarded templates."""
MIN_CAPACITY = 256
_RESERVED_SLOT_COUNT = 2
_GROWTH_THRESHOLD = 1.2
_GROWTH_FACTOR = 1.5
_NO_SLOTS = np.empty(0, np.int64)


class SlotLease:
    """Prevents the reallocation of `slots` until it is released or garbage-collected."""

    __slots__ = ("__weakref__", "slots")

    def __init__(self, slots: Ids) -> None:
        self.slots = slots


class TemplatePool:
    """Thread-safe. It calls `resize_storage` with the new capacity before using more slots."""

    def __init__(self, resize_storage: Callable[[int], None]) -> None:
        self.capacity = 0
        self._resize_storage = resize_storage
        self._free_slots = np.empty(0, np.int64)
        self._leases = weakref.WeakSet[SlotLease]()
        self._lock = threading.Lock()

    def allocate_slots(self, slot_count: int) -> SlotLease:
        with self._lock:
            if slot_count > len(self._free_slots):
                self._collect_free_slots(slot_count)
            lease = SlotLease(self._free_slots[:slot_count])
            self._free_slots = self._free_slots[slot_count:]
            self._leases.add(lease)
        return lease

    def retain_slots(self, slots: Ids) -> SlotLease:
        """Return another lease on `slots`, which a live lease must still refer to."""
        lease = SlotLease(slots)
        with self._lock:
            self._leases.add(lease)
        return lease

    def release_slots(self, lease: SlotLease) -> None:
        """Empty `lease` now. Its slots become free, unless another lease refers to them."""
        with self._lock:
            lease.slots = _NO_SLOTS

    def reserve_capacity(self, capacity: int) -> None:
        with self._lock:
            self._grow_storage(capacity)

    def _grow_storage(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._resize_storage(capacity)
            self.capacity = capacity

    def _collect_free_slots(self, requested_count: int) -> None:
        leased_slots = (lease.slots.ravel() for lease in self._leases)
        is_used = np.bincount(np.concatenate([np.arange(_RESERVED_SLOT_COUNT), *leased_slots])) > 0
        required_count = int(is_used.sum()) + requested_count
        if required_count * _GROWTH_THRESHOLD > self.capacity:
            self._grow_storage(max(int(required_count * _GROWTH_FACTOR), MIN_CAPACITY))
        self._free_slots = np.flatnonzero(~np.pad(is_used, (0, self.capacity - len(is_used))))
