"""Maps our errors to gRPC status codes, and back."""

from marl import errors

ERRORS: dict[str, type[errors.ArenaError]] = {
    "ABORTED": errors.ArenaError,
    "ALREADY_EXISTS": errors.TakenError,
    "FAILED_PRECONDITION": errors.OutOfOrderError,
    "INVALID_ARGUMENT": errors.InputError,
    "NOT_FOUND": errors.NotFoundError,
    "PERMISSION_DENIED": errors.ForbiddenError,
    "RESOURCE_EXHAUSTED": errors.LimitError,
    "UNAUTHENTICATED": errors.AccessError,
    "UNIMPLEMENTED": errors.UnsupportedError,
}
_STATUSES = {kind: status for status, kind in ERRORS.items()}

# gRPC replaces the status when its detail is over 8 KiB, after escaping has tripled some bytes.
_DETAIL_BYTES = 2400


def encode_error(error: errors.ArenaError) -> tuple[str, str]:
    """The status's name and its detail. A long traceback keeps its beginning and its end."""
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    detail = str(error).encode(errors="replace")
    if len(detail) > _DETAIL_BYTES:
        head = _DETAIL_BYTES // 4
        detail = detail[:head] + b"\n[...]\n" + detail[head - _DETAIL_BYTES :]
    return status, detail.decode(errors="ignore")
