"""The chain. Each seal lists the hashes of some records, names the seal before it, and is signed.

Stored chains and kept checkpoints depend on every byte that is hashed or signed here.
"""

import struct
from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from whyphi.schemas.errors import invalid_field
from whyphi.store.ids import now

NO_SEAL = bytes(32)

_LEAF = struct.Struct(">Q32s")  # a record's position, and the hash of its envelope


class Seal(NamedTuple):
    """In the order of the table's columns."""

    number: int
    last_position: int
    sealed_at: str
    previous: bytes
    public_key: bytes
    signature: bytes
    leaves: bytes

    def hash(self) -> bytes:
        head = f"whyphi seal 1 {self.number} {self.last_position} {self.sealed_at} "
        return sha256(head.encode() + self.previous + sha256(self.leaves).digest()).digest()

    def mark(self) -> "Mark":
        return Mark(self.number, self.hash(), self.public_key, self.signature)

    def hashes_by_position(self) -> dict[int, bytes]:
        whole = len(self.leaves) - len(self.leaves) % _LEAF.size
        return dict(_LEAF.iter_unpack(self.leaves[:whole]))


class Mark(NamedTuple):
    """A seal's signed hash. As text it is a checkpoint, which commits to the chain before it."""

    number: int
    hash: bytes
    public_key: bytes
    signature: bytes

    def __str__(self) -> str:
        return f"{self.number}.{self.hash.hex()}.{self.public_key.hex()}.{self.signature.hex()}"

    @classmethod
    def parse(cls, checkpoint: str, field: str = "checkpoint") -> "Mark":
        try:
            number, *parts = checkpoint.strip().split(".")
            mark = cls(int(number), *map(bytes.fromhex, parts))
        except (ValueError, TypeError):
            mark = None
        if mark is None or not mark.is_signed_by({mark.public_key}):
            raise invalid_field(field, "This is not a checkpoint, or it has been altered.")
        return mark

    def is_signed_by(self, public_keys: Collection[bytes]) -> bool:
        return self.public_key in public_keys and is_signed(
            _statement(self.number, self.hash), self.signature, self.public_key
        )


def make_seal(
    previous: Seal | None, hashes: Iterable[tuple[int, bytes]], key: Ed25519PrivateKey
) -> Seal:
    """Sign the seal after `previous`, over records' (position, envelope hash) in order."""
    leaves = b"".join(_LEAF.pack(*leaf) for leaf in hashes)
    seal = Seal(
        number=1 if previous is None else previous.number + 1,
        last_position=_LEAF.unpack(leaves[-_LEAF.size :])[0],
        sealed_at=now(),
        previous=NO_SEAL if previous is None else previous.hash(),
        public_key=key.public_key().public_bytes_raw(),
        signature=b"",
        leaves=leaves,
    )
    return seal._replace(signature=key.sign(_statement(seal.number, seal.hash())))


def is_signed(message: bytes, signature: bytes, public_key: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _statement(number: int, seal_hash: bytes) -> bytes:
    return f"whyphi checkpoint 1 {number} {seal_hash.hex()}".encode()
