"""Work that may fail on some ranks, and then fails on all of them."""

from collections.abc import Callable
from typing import Any

from meshwright.checkpoint.manifest import CheckpointError
from meshwright.comm import Transport, gather_json
from meshwright.errors import CommunicationError, UnsupportedError

_KINDS = (CheckpointError, UnsupportedError, OSError, TypeError, ValueError, Exception)


def together(host: Transport, failing: str, work: Callable[[], object]) -> list[Any]:
    """Each rank's result of `work`, as JSON. If it raises on any rank, all raise the same error,
    which starts with `failing` unless it is a refusal."""
    cause = None
    try:
        reply = {"result": work()}
    except CommunicationError:
        raise
    except Exception as error:
        cause, reply = error, _describe(error)
    replies = gather_json(host, reply)
    for rank, each in enumerate(replies):
        if "result" not in each:
            place = "" if replies.count(each) == host.size else f" (on rank {rank})"
            raise _rebuild(f"{failing}{place}", **each) from cause
    return [each["result"] for each in replies]


def _describe(error: Exception) -> dict[str, Any]:
    kind = next(place for place, each in enumerate(_KINDS) if isinstance(error, each))
    number = error.errno if isinstance(error, OSError) else None
    text = str(error).removeprefix(f"[Errno {number}] ") or type(error).__name__
    return {"kind": kind, "number": number, "text": text}


def _rebuild(failing: str, kind: int, number: int | None, text: str) -> Exception:
    error = RuntimeError if _KINDS[kind] is Exception else _KINDS[kind]
    if issubclass(error, UnsupportedError):
        return error(text)
    return OSError(number, f"{failing}: {text}") if number else error(f"{failing}: {text}")
