"""The sessions of one process: creation, lookup by owner, expiry and closing."""

import logging
import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Protocol

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError
from siamfast_model import SessionState
from siamfast_server.config import ServerConfig
from siamfast_server.errors import SessionExists
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.session_resources import SessionResources
from siamfast_server.sessions.session import Session
from siamfast_server.sessions.state_history import SessionProgress, StateHistory

log = logging.getLogger(__name__)
type SessionKey = tuple[bytes, str]
"""A session's owner and id."""


class StoreCoordinator(Protocol):
    """A worker's connection to the rest of a server that has several stores."""

    def report_session_change(self, session: Session) -> None:
        """Called after `session` was opened or closed."""

    async def evict_detached_sessions(self) -> None:
        """Call `SessionStore.evict_detached_sessions` in every worker."""


def _validate_session_id(session_id: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,128}", session_id, re.ASCII):
        raise InvalidInput("a session id must be 1 to 128 letters, digits or ._:- characters")
    return session_id


class SessionStore:
    """Each credential has its own id namespace, so it cannot access or detect other sessions."""

    def __init__(
        self,
        config: ServerConfig,
        budget: MemoryBudget,
        cancel_requests: Callable[[Session, SiamFastError], None],
        clock: Callable[[], float],
        coordinator: StoreCoordinator | None,
    ) -> None:
        self._config = config
        self._budget = budget
        self._cancel_requests = cancel_requests
        self._clock = clock
        self._coordinator = coordinator
        self._sessions: dict[SessionKey, Session] = {}
        self._opening_keys: set[SessionKey] = set()

    def list_sessions(self) -> list[Session]:
        return list(self._sessions.values())

    async def create_session(
        self,
        owner: bytes,
        new_session: pb.NewSession,
        ends_with_stream: bool,
        create_state: Callable[[pb.NewSession], Awaitable[SessionState]],
    ) -> Session:
        """Open a session. `create_state` is called after a session slot has been reserved.

        Raises:
            InvalidInput: The id is invalid or in use.
            Overloaded: The session would exceed `--max-sessions` or `--max-memory-bytes`.
        """
        session_id = _validate_session_id(new_session.session_id or uuid.uuid4().hex)
        key, drop_late = (owner, session_id), new_session.drop_late
        if key in self._sessions or key in self._opening_keys:
            raise SessionExists(f"session {session_id} already exists")
        resources = SessionResources(self._budget, drop_late)
        self._opening_keys.add(key)
        try:
            await self._reserve_slot(resources, drop_late)
            state = await create_state(new_session)
            resources.reserve_history()
        except BaseException:
            resources.release()
            raise
        finally:
            self._opening_keys.remove(key)
        progress = SessionProgress(state, max(state.next_frame_id, new_session.next_frame_id))
        session = self._sessions[key] = Session(
            session_id, owner, progress, resources, drop_late, ends_with_stream, self._clock()
        )
        if new_session.resumable:
            session.state_history = StateHistory(self._config.retained_state_count)
        session.update_reservations()
        if self._coordinator:
            self._coordinator.report_session_change(session)
        log.info("session opened", extra={"session": session_id, "targets": len(state)})
        return session

    def get_session(self, owner: bytes, session_id: str) -> Session:
        """Return the session and restart its idle timeout, or raise `SessionLost`."""
        session = self._sessions.get((owner, _validate_session_id(session_id)))
        if session is None or self._is_expired(session):
            raise SessionLost(
                f"session {session_id} is not on this server: it was never created, was closed, "
                f"or expired after {self._config.idle_timeout_s:g} s idle (--idle-timeout-s)"
            )
        self.restart_idle_timeout(session)
        return session

    def restart_idle_timeout(self, session: Session) -> None:
        session.last_used_time = self._clock()

    def close_session(self, session: Session, reason: str) -> None:
        """`reason` is a predicate, such as "expired", that follows the session id in an error."""
        if session.is_closed:
            return
        session.is_closed = True
        del self._sessions[session.owner, session.id]
        session.resources.release()
        if self._coordinator:
            self._coordinator.report_session_change(session)
        self.detach_stream(session, SessionLost(f"session {session.id} {reason}"))
        log.info("session closed", extra={"session": session.id, "reason": reason})

    def detach_stream(self, session: Session, error: SiamFastError) -> None:
        """End the session's stream, and reject its waiting requests, with `error`."""
        end_stream, session.end_stream = session.end_stream, None
        if end_stream:
            end_stream(error)
        self._cancel_requests(session, error)
        self.restart_idle_timeout(session)

    def close_expired_sessions(self) -> None:
        for session in filter(self._is_expired, self.list_sessions()):
            self.close_session(session, "expired")

    def evict_detached_sessions(self) -> None:
        """Close the sessions whose stream disconnected. Their clients resume from snapshots."""
        for session in self.list_sessions():
            if session.ends_with_stream and session.end_stream is None:
                self.close_session(session, "was evicted for a new session")

    def _is_expired(self, session: Session) -> bool:
        config = self._config
        is_idle = session.end_stream is None and not session.queue.requests
        timeout_s = config.reattach_s if session.ends_with_stream else config.idle_timeout_s
        return is_idle and self._clock() - session.last_used_time > timeout_s

    async def _reserve_slot(self, resources: SessionResources, drop_late: bool) -> None:
        if not self._budget.has_session_capacity(drop_late):
            if self._coordinator:
                await self._coordinator.evict_detached_sessions()
            else:
                self.evict_detached_sessions()
        if not resources.try_reserve_slot(self._config.max_sessions):
            raise Overloaded(f"open sessions are at {self._config.describe_limit('max_sessions')}")
