"""Reserve memory for a request's pixels, or reject the request."""

from siamfast_core.errors import Overloaded
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.reservation import Reservation
from siamfast_server.sessions.request import PacketRequest, PendingRequest
from siamfast_server.sessions.session import Session


def should_delay_request(budget: MemoryBudget, session: Session, peak_bytes: int) -> bool:
    """Half of `max_queued_bytes` is for each stream's first frame, so that no stream starves."""
    if not peak_bytes or not session.queue.reserved_frame_count:
        return False
    return budget.counters.queued_bytes.total + peak_bytes > budget.limits.max_queued_bytes // 2


def admit_request(budget: MemoryBudget, session: Session, request: PendingRequest) -> None:
    """Give a DECODING request its reservation, or reject its image or picture."""
    reservation = Reservation(budget.counters.queued_bytes)
    session.queue.assign_reservation(request, reservation)
    try:
        if not reservation.try_resize(request.peak_bytes, budget.limits.max_queued_bytes):
            raise Overloaded(
                f"queued frames would exceed {budget.describe_limit('max_queued_bytes')}"
            )
        if isinstance(request, PacketRequest):
            session.resources.reserve_decoder(request.decoder_bytes)
    except Overloaded as error:
        if isinstance(request, PacketRequest):
            request.reject_picture(error.with_traceback(None))
            reservation.resize(request.peak_bytes)
        else:
            request.reject(error.with_traceback(None))
            session.queue.release_request(request)
