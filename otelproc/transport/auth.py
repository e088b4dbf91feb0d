"""Bearer tokens and basic auth, with the keys of the Collector's `bearertokenauth` and `basicauth`."""

import asyncio
import base64
import hmac
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from otelproc.settings.files import FileBackedValue, ReadableFile, read_lines
from otelproc.settings.model import ConfigModel, SetupError
from otelproc.transport.oauth2_config import OAuth2ClientConfig
from otelproc.transport.urls import format_basic_authorization

INVALID_CREDENTIALS_MESSAGE = "missing or invalid credentials"
_BCRYPT_HASH = re.compile(rb"\$2[aby]\$\d\d\$[./A-Za-z0-9]{53}")
_PASSWORD_HASH_PREFIX = re.compile(rb"\$\w+\$|\{S?SHA\}")


def validate_header_value(value: str, location: object) -> str:
    """Return `value` stripped. The error names only `location`, because `value` may be a secret."""
    value = value.strip()
    if not re.fullmatch(r"[ -~]+", value):
        raise SetupError(f"{location} must be one line of printable ASCII")
    return value


def _validate_credentials(read_credentials: Callable[[], object]) -> None:
    """Convert a SetupError to ValueError, which pydantic reports with the location in the config."""
    try:
        read_credentials()
    except SetupError as error:
        raise ValueError(str(error)) from None


def _read_tokens(path: Path) -> list[str]:
    """Read one token per line. A `#` starts a comment at the start of a line or after whitespace."""
    uncommented_lines = (re.sub(r"(^|\s+)#.*", "", line) for line in read_lines(path))
    tokens = [line for line in uncommented_lines if line]
    if not tokens:
        raise SetupError(f"{path} contains only comments; add a line with a token")
    return tokens


class BearerTokenConfig(ConfigModel):
    token: SecretStr | None = None
    """The token that a server requires or a client sends. Set exactly one of `token`, `tokens` and
    `filename`."""
    tokens: tuple[SecretStr, ...] = ()
    """A list of tokens. A server accepts any of them, and a client sends the first."""
    filename: ReadableFile | None = None
    """The path of a file with one token per line. A `#` at the start of a line or after whitespace
    starts a comment."""
    scheme: str = "Bearer"
    """The authentication scheme that precedes the token in the header value."""
    header: str = "Authorization"
    """The name of the request header that carries the token."""

    @model_validator(mode="after")
    def _validate_token_source(self) -> Self:
        source_count = sum(map(bool, (self.token, self.tokens, self.filename)))
        if source_count != 1:
            raise ValueError(f"set exactly one of token, tokens and filename; {source_count} are set")
        _validate_credentials(self.read_header_values)
        return self

    def read_header_values(self) -> list[str]:
        if self.filename:
            tokens = _read_tokens(self.filename)
            location = f"each token in {self.filename}"
        else:
            tokens = [secret.get_secret_value() for secret in (self.token, *self.tokens) if secret]
            location = "a token"
        return [f"{self.scheme} {validate_header_value(token, location)}".strip() for token in tokens]


class HtpasswdConfig(ConfigModel):
    file: ReadableFile | None = None
    """The path of an htpasswd file, whose lines have the same format as those of `inline`."""
    inline: SecretStr | None = None
    """One `user:password` line per user. The password is plain text, or a bcrypt hash from
    `htpasswd -B`."""

    @model_validator(mode="after")
    def _validate_users(self) -> Self:
        _validate_credentials(self.read_users)
        return self

    def read_users(self) -> dict[bytes, bytes]:
        """Return the password or bcrypt hash of each user. Blank lines and comments are skipped."""
        lines = read_lines(self.file) if self.file else []
        if self.inline:
            lines += self.inline.get_secret_value().splitlines()
        entries = [line.encode().partition(b":") for line in map(str.strip, lines) if line and line[0] != "#"]
        if not entries or not all(password for _, _, password in entries):
            raise SetupError(f"{self.file or 'htpasswd'} must contain lines of the form user:password")
        for user, _, password in entries:
            if _PASSWORD_HASH_PREFIX.match(password) and not _BCRYPT_HASH.fullmatch(password):
                raise SetupError(
                    f"the password hash of user {user.decode()!r} is not bcrypt; generate it with htpasswd -B"
                )
        return {user: password for user, _, password in entries}


class BasicCredentials(ConfigModel):
    username: str = ""
    """The user name that the client sends."""
    password: SecretStr = SecretStr("")
    """The password that the client sends."""
    username_file: ReadableFile | None = None
    """The path of a file that contains the user name. It takes precedence over `username`."""
    password_file: ReadableFile | None = None
    """The path of a file that contains the password. It takes precedence over `password`."""

    def read_header_value(self) -> str:
        username = read_lines(self.username_file)[0] if self.username_file else self.username
        password = self.password.get_secret_value()
        if self.password_file:
            password = read_lines(self.password_file)[0]
        return format_basic_authorization(username, password.rstrip("\n"))


class BasicAuthConfig(ConfigModel):
    htpasswd: HtpasswdConfig | None = None
    """The users that a server accepts. Set either this or `client_auth`."""
    client_auth: BasicCredentials | None = None
    """The credentials that a client sends. Set either this or `htpasswd`."""

    @model_validator(mode="after")
    def _validate_role(self) -> Self:
        if bool(self.htpasswd) == bool(self.client_auth):
            raise ValueError("set exactly one of htpasswd (for a server) and client_auth (for a client)")
        return self


AUTH_EXTENSION_MODELS: dict[str, type[BearerTokenConfig | BasicAuthConfig | OAuth2ClientConfig]] = {
    "bearertokenauth": BearerTokenConfig,
    "basicauth": BasicAuthConfig,
    "oauth2client": OAuth2ClientConfig,
}


class AuthConfig(ConfigModel):
    authenticator: str
    """The id of a `bearertokenauth`, `basicauth` or, for a client, `oauth2client` extension that is
    defined under `extensions`."""
    extension: SkipJsonSchema[BearerTokenConfig | BasicAuthConfig | OAuth2ClientConfig] = Field(exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _resolve_extension(cls, section: Any, info: ValidationInfo) -> Any:
        extension_id = section.get("authenticator") if isinstance(section, dict) else None
        if not isinstance(extension_id, str):
            raise ValueError("expected `authenticator:` with the id of an extension")
        extensions = (info.context or {}).get("extensions", {})
        if extension_id not in extensions:
            raise ValueError(f"extension {extension_id!r} is not defined; add it under 'extensions:'")
        return {**section, "extension": extensions[extension_id]}


def _validate_server_auth(auth: AuthConfig) -> AuthConfig:
    if isinstance(auth.extension, OAuth2ClientConfig):
        raise ValueError(f"{auth.authenticator!r} is only for clients; use bearertokenauth or basicauth")
    if isinstance(auth.extension, BasicAuthConfig) and not auth.extension.htpasswd:
        raise ValueError(f"a server requires `htpasswd` in extension {auth.authenticator!r}")
    return auth


def _validate_client_auth(auth: AuthConfig) -> AuthConfig:
    if isinstance(auth.extension, BasicAuthConfig) and not auth.extension.client_auth:
        raise ValueError(f"a client requires `client_auth` in extension {auth.authenticator!r}")
    return auth


ServerAuthConfig = Annotated[AuthConfig, AfterValidator(_validate_server_auth)]
ClientAuthConfig = Annotated[AuthConfig, AfterValidator(_validate_client_auth)]


def build_auth_headers(auth: AuthConfig | None) -> FileBackedValue[dict[str, str]]:
    """Return a client's authentication headers, which are reloaded when a credential file changes."""
    match auth and auth.extension:
        case BearerTokenConfig() as bearer:
            return FileBackedValue(
                lambda: {bearer.header.lower(): bearer.read_header_values()[0]}, bearer.filename
            )
        case BasicAuthConfig(client_auth=BasicCredentials() as credentials):
            return FileBackedValue(
                lambda: {"authorization": credentials.read_header_value()},
                credentials.username_file,
                credentials.password_file,
            )
    return FileBackedValue(dict)


class ServerAuthenticator:
    """Verifies the credentials of incoming requests."""

    def __init__(self, auth: AuthConfig) -> None:
        self.header_name = "authorization"
        self.challenge = "Bearer"
        """The value of the WWW-Authenticate header in a 401 response."""
        self._token_header_values: FileBackedValue[list[str]] = FileBackedValue(list)
        self._passwords_by_user: FileBackedValue[dict[bytes, bytes]] = FileBackedValue(dict)
        self._verified_passwords_by_hash: dict[bytes, bytes] = {}
        self._bcrypt_lock = asyncio.Lock()
        extension = auth.extension
        if isinstance(extension, BearerTokenConfig):
            self.header_name = extension.header.lower()
            self._token_header_values = FileBackedValue(extension.read_header_values, extension.filename)
        elif isinstance(extension, BasicAuthConfig) and extension.htpasswd:
            self.challenge = 'Basic realm="otelproc"'
            self._passwords_by_user = FileBackedValue(extension.htpasswd.read_users, extension.htpasswd.file)

    async def authenticate_request(self, header_value: str) -> bool:
        """Return True if `header_value`, from the header `header_name`, contains valid credentials."""
        if not header_value.isascii():
            return False
        if any(hmac.compare_digest(header_value, expected) for expected in self._token_header_values.get()):
            return True
        try:
            user, _, password = base64.b64decode(header_value.removeprefix("Basic ")).partition(b":")
        except ValueError:
            return False
        stored_password = self._passwords_by_user.get().get(user)
        if stored_password is None:
            return False
        if _BCRYPT_HASH.fullmatch(stored_password):
            return await self._verify_hashed_password(password, stored_password)
        return hmac.compare_digest(stored_password, password)

    async def _verify_hashed_password(self, password: bytes, password_hash: bytes) -> bool:
        """Compare `password` with `password_hash`, and cache the first password that matches.

        bcrypt is deliberately slow, so it runs in a thread, for one request at a time.
        """
        verified_passwords = self._verified_passwords_by_hash
        if password_hash not in verified_passwords:
            async with self._bcrypt_lock:
                is_unverified = password_hash not in verified_passwords
                if is_unverified and await asyncio.to_thread(_matches_bcrypt_hash, password, password_hash):
                    verified_passwords[password_hash] = password
        verified_password = verified_passwords.get(password_hash)
        return verified_password is not None and hmac.compare_digest(verified_password, password)


def _matches_bcrypt_hash(password: bytes, password_hash: bytes) -> bool:
    import bcrypt  # Only a server with hashed passwords needs it.

    try:
        return bcrypt.checkpw(password, password_hash)
    except ValueError:  # The password exceeds bcrypt's limit of 72 bytes, or the salt is invalid.
        return False
