"""Post a JSON document to a webhook."""

from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

import requests
from pydantic import AfterValidator, SecretStr
from yarl import URL

from otelproc.notifications.mail import DeliveryError
from otelproc.settings.files import ReadableFile
from otelproc.settings.model import ConfigModel, PositiveDuration, SetupError
from otelproc.transport.forward_proxy import select_proxy


def _validate_url(url: SecretStr) -> SecretStr:
    parts = urlsplit(url.get_secret_value())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


class WebhookSettings(ConfigModel):
    url: Annotated[SecretStr, AfterValidator(_validate_url)]
    """The URL that receives a POST request for each message."""
    headers: dict[str, SecretStr] = {}
    """Additional request headers, such as `Authorization`."""
    ca_file: ReadableFile | None = None
    """The path of the CA certificates that verify the server."""
    timeout: PositiveDuration = 30
    """The timeout of the connection, and of the response."""


def _build_proxies(url: str) -> dict[str, str]:
    proxy = select_proxy(URL(url), None, uses_variables=True)
    if not proxy:
        return {}
    return {"all": str(proxy.url.with_user(proxy.username or None).with_password(proxy.password or None))}


def post_webhook(settings: WebhookSettings, document: Mapping[str, object]) -> None:
    """Raise DeliveryError unless the response has a 2xx status. The call blocks."""
    url = settings.url.get_secret_value()
    # The path of a chat service's URL is a secret, and the library's error messages contain it.
    webhook_name = f"the webhook on {urlsplit(url).hostname}"
    session = requests.Session()
    session.trust_env = False  # Otherwise ~/.netrc would replace the Authorization header.
    try:
        with (
            session,
            session.post(
                url,
                json=document,
                headers={name: value.get_secret_value() for name, value in settings.headers.items()},
                verify=str(settings.ca_file) if settings.ca_file else True,
                proxies=_build_proxies(url),
                timeout=settings.timeout,
                # A redirect to a login page would end in status 200, without a delivery.
                allow_redirects=False,
                stream=True,
            ) as response,
        ):
            status = response.status_code
    except SetupError as error:
        raise DeliveryError(f"cannot reach {webhook_name}: {error}") from None
    except (OSError, ValueError) as error:
        raise DeliveryError(f"the request to {webhook_name} failed with {type(error).__name__}") from None
    if not 200 <= status < 300:
        raise DeliveryError(f"{webhook_name} returned HTTP status {status}")
