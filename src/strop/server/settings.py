"""The `[server]` table."""

import ipaddress
import os
import socket
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt

from strop.core.errors import UsageError
from strop.core.settings import Settings
from strop.ipc.addresses import listen
from strop.ipc.keys import KEY_VARIABLE

IMAGES_BODY_MIB = 96.0  # holds the largest image, in base64


class ServerSettings(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any address other than loopback needs `api_key` or `allow_no_key`."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 picks a free one."""
    api_key: str | None = Field(None, min_length=1, repr=False)
    """The key that every route but /health requires. By default the environment variable STROP_API_KEY."""
    allow_no_key: bool = False
    """Serve other machines without a key. Anyone who reaches the port can use the model and replace its weights."""
    max_requests: PositiveInt = 1024
    """The most requests that may be running or queued; one for n replies counts n times. Others get status 429."""
    max_body_mib: PositiveFloat = 8.0
    """The largest request body, in MiB. A larger one gets status 413. For a vision model the default is 96."""

    @property
    def key(self) -> str | None:
        """The key that the roles of a run share."""
        return self.api_key or os.environ.get(KEY_VARIABLE, "").strip() or None

    def for_images(self) -> Self:
        """These settings for a vision model."""
        is_chosen = "max_body_mib" in self.model_fields_set
        return self if is_chosen else self.model_copy(update={"max_body_mib": IMAGES_BODY_MIB})

    def bind(self) -> socket.socket:
        """Open the server's socket. An address other than loopback is refused unless there is a key."""
        listening = listen(self.host, self.port, "Stop what is using it, or change server.host or server.port.")
        if not (ipaddress.ip_address(listening.getsockname()[0]).is_loopback or self.api_key or self.allow_no_key):
            listening.close()
            raise UsageError(
                f'server.host = "{self.host}" lets other machines use the model and replace its weights. Set '
                "server.api_key or STROP_API_KEY, or on a network that you trust, server.allow_no_key = true."
            )
        return listening
