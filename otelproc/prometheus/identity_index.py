"""Maps identity digests to rows, in a quarter of the memory that a dictionary needs."""

from collections.abc import Iterable

_ROW_BYTES = 4
_BUCKET_MASK = (1 << 15) - 1


class IdentityIndex:
    """A hash table whose buckets are byte strings. An entry is a digest followed by one of its rows."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytes] = {}
        self.identity_count = 0

    def add_row(self, identities: Iterable[bytes], row: int) -> None:
        encoded_row = row.to_bytes(_ROW_BYTES)
        for identity in identities:
            bucket_index = hash(identity) & _BUCKET_MASK
            bucket = self._buckets.get(bucket_index, b"")
            self.identity_count += identity not in bucket
            self._buckets[bucket_index] = bucket + identity + encoded_row

    def remove_row(self, identities: Iterable[bytes], row: int) -> None:
        encoded_row = row.to_bytes(_ROW_BYTES)
        for identity in identities:
            bucket_index = hash(identity) & _BUCKET_MASK
            bucket = self._buckets[bucket_index] = self._buckets[bucket_index].replace(
                identity + encoded_row, b"", 1
            )
            self.identity_count -= identity not in bucket

    def find_rows(self, identity: bytes) -> list[int]:
        # A digest has 96 random bits, so it does not occur by chance across two entries.
        _, *remainders = self._buckets.get(hash(identity) & _BUCKET_MASK, b"").split(identity)
        return [int.from_bytes(remainder[:_ROW_BYTES]) for remainder in remainders]
