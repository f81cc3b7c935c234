"""The official clients, made to validate every reply against their typed models."""

from typing import Any

from harness import skip_unless_ci
from serving import Server

try:
    import anthropic
    import openai
except ImportError:
    anthropic = openai = None  # type: ignore[assignment]


def connect(package: Any, name: str, url: str, key: str, strict: bool) -> Any:
    if package is None:
        skip_unless_ci("needs the openai and anthropic packages")
    return getattr(package, name)(
        base_url=url,
        api_key=key,
        max_retries=0,
        http_client=package.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )


def client_of(server: Server, key: str = "unused", strict: bool = True) -> Any:
    return connect(openai, "OpenAI", server.url + "/v1", key, strict)


def anthropic_client_of(server: Server, key: str = "unused") -> Any:
    return connect(anthropic, "Anthropic", server.url, key, True)
