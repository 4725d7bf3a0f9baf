"""A store's address: where its processes listen, and the token that they require."""

import hmac
import re
from dataclasses import dataclass, field
from functools import cached_property

from tidemill.store.errors import StoreError

_ENDPOINTS = r"[^,/@\s]+:\d+(?:,[^,/@\s]+:\d+)*"
_FORM = re.compile(rf"tidemill-store://([^@/]*)@({_ENDPOINTS})/({_ENDPOINTS})")


@dataclass(frozen=True)
class Address:
    token: str = field(repr=False)
    controllers: tuple[str, ...]
    units: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Address":
        if not isinstance(text, str) or not (match := _FORM.fullmatch(text.strip())):
            raise StoreError("That is not a store's address. Pass the `address` of what `serve` returned.")
        return Address(match[1], tuple(match[2].split(",")), tuple(match[3].split(",")))

    def text(self) -> str:
        return f"tidemill-store://{self.token}@{','.join(self.controllers)}/{','.join(self.units)}"

    def controller_of(self, step: int) -> str:
        return self.controllers[step % len(self.controllers)]

    @cached_property
    def store_id(self) -> str:
        """Identifies the store that a `BatchMeta` belongs to, without revealing the token."""
        return derive(self.token, "store")[:12]


def derive(token: str, purpose: str) -> str:
    """A secret for one purpose, which only holders of the token can compute."""
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()[:32]
