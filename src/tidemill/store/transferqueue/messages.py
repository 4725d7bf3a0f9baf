"""The messages of verl's protocol, and how its servers are named."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Self

from tidemill.store.codec.values import decode_values, encode_values
from tidemill.store.errors import StoreError
from tidemill.store.protocol.address import Address
from tidemill.store.transferqueue.bodies import flatten, restore

PORTS = {"controller": "request_handle_socket", "storage": "put_get_socket"}


class ZMQRequestType(Enum):
    GET_META = "GET_META"
    GET_META_RESPONSE = "GET_META_RESPONSE"
    GET_CLEAR_META = "GET_CLEAR_META"
    GET_CLEAR_META_RESPONSE = "GET_CLEAR_META_RESPONSE"
    CLEAR_META = "CLEAR_META"
    CLEAR_META_RESPONSE = "CLEAR_META_RESPONSE"
    PUT_DATA = "PUT_DATA"
    PUT_DATA_RESPONSE = "PUT_DATA_RESPONSE"
    GET_DATA = "GET_DATA"
    GET_DATA_RESPONSE = "GET_DATA_RESPONSE"
    CLEAR_DATA = "CLEAR_DATA"
    CLEAR_DATA_RESPONSE = "CLEAR_DATA_RESPONSE"


@dataclass
class ZMQServerInfo:
    role: Any
    id: str
    ip: str
    ports: dict[str, int | str]
    _store: str | None = field(default=None, repr=False)
    """The address, if this is a process of a Tidemill store."""

    @classmethod
    def create(cls, role: Any, id: str, ip: str, ports: dict[str, int | str]) -> Self:
        return cls(role, id, ip, ports)


def server_infos(address: str, role: Literal["controller", "storage"]) -> dict[str, ZMQServerInfo]:
    parsed, infos = Address.parse(address), {}
    for number, endpoint in enumerate(parsed.controllers if role == "controller" else parsed.units):
        host, _, port = endpoint.rpartition(":")
        name = f"{role}_{number}"
        infos[name] = ZMQServerInfo(role, name, host.strip("[]"), {PORTS[role]: int(port)}, address)
    return infos


@dataclass
class ZMQMessage:
    request_type: ZMQRequestType
    sender_id: str
    body: dict[str, Any]
    receiver_id: str | None = None

    @classmethod
    def create(
        cls, request_type: ZMQRequestType, sender_id: str, body: dict[str, Any], receiver_id: str | None = None
    ) -> Self:
        return cls(request_type, sender_id, body, receiver_id)

    def serialize(self) -> bytes:
        try:
            return encode_values([[self.request_type.value, self.sender_id, flatten(self.body), self.receiver_id]])[0]
        except (ValueError, RecursionError) as error:
            raise StoreError(f"This message's body can't be sent: {error}.") from None

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        try:
            ((request_type, sender_id, body, receiver_id),) = decode_values(data, 1)
            return cls(ZMQRequestType(request_type), sender_id, restore(body), receiver_id)
        except Exception as error:  # of torch, tensordict or msgspec, at whatever the bytes said
            raise StoreError(f"These bytes are not a ZMQMessage: {error!s:.200}") from None
