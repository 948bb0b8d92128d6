"""Translates vLLM's exceptions, which cannot be unpickled where it is not installed."""

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.v1.engine.exceptions import EngineDeadError

from beamsplit.errors import ApiError, InvalidRequest, Overloaded, ReplicaLost

ENGINE_DIED = "vLLM's engine process died."
VLLM_ERRORS = (EngineDeadError, GracefulHTTPError, VLLMClientError)


def translated(error: Exception) -> ApiError:
    if isinstance(error, EngineDeadError):
        return ReplicaLost(ENGINE_DIED)
    kind = Overloaded if isinstance(error, GracefulHTTPError) else InvalidRequest
    return kind(str(error))
