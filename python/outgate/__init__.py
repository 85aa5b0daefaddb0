"""A client for Outgate's operator API. The plug-ins are in `outgate.inspect_ai` and `outgate.harbor`."""

from .async_client import AsyncClient
from .client import Client
from .errors import ApiError, OutageError, OutgateError, UnreachableError
from .types import Event, Grouping, Json, NewSandbox, Opened, Receipt, Rule, SummaryRow

__all__ = [
    "ApiError",
    "AsyncClient",
    "Client",
    "Event",
    "Grouping",
    "Json",
    "NewSandbox",
    "Opened",
    "OutageError",
    "OutgateError",
    "Receipt",
    "Rule",
    "SummaryRow",
    "UnreachableError",
]
