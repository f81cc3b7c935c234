"""The official client, made to validate every reply against its typed models."""

from typing import Any

from harness import skip_unless_ci
from serving import Server

try:
    import openai
except ImportError:
    openai = None  # type: ignore[assignment]


def client_of(server: Server, key: str = "unused", strict: bool = True) -> Any:
    if openai is None:
        skip_unless_ci("needs the openai package")
    return openai.OpenAI(
        base_url=server.url + "/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )
