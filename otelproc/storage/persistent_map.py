"""A dictionary that is saved in each checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from otelproc.runtime.tracked_map import TrackedMap

_encode_page = msgspec.msgpack.Encoder().encode


class PersistentMap[Key, Value](TrackedMap[Key, Value]):
    """A map whose changed pages are saved. Call `mark_changed` after modifying a value in place.

    Entries are assigned to pages in insertion order, and each page is one database row. The entries of one
    node are inserted together and change together, so a scrape rewrites one row.
    """

    def __init__(
        self, pages: Iterable[tuple[int, bytes]], key_type: Any, value_type: Any, entries_per_page: int
    ) -> None:
        self._entries_per_page = entries_per_page
        decode_page = msgspec.msgpack.Decoder(dict[key_type, value_type]).decode
        self._pages: dict[int, dict[Key, Value]] = {
            page_number: decode_page(encoded_page) for page_number, encoded_page in pages
        }
        self._page_number_by_key = {
            key: page_number for page_number, page in self._pages.items() for key in page
        }
        self._last_page_number = max(self._pages, default=0)
        self._changed_page_numbers: set[int] = set()

    def __getitem__(self, key: Key) -> Value:
        return self._pages[self._page_number_by_key[key]][key]

    def get(self, key: Key, default: Any = None) -> Any:
        page_number = self._page_number_by_key.get(key)
        return default if page_number is None else self._pages[page_number][key]

    def __contains__(self, key: object) -> bool:
        return key in self._page_number_by_key

    def __setitem__(self, key: Key, value: Value) -> None:
        page_number = self._page_number_by_key.get(key)
        if page_number is None:
            if len(self._pages.get(self._last_page_number, ())) >= self._entries_per_page:
                self._last_page_number += 1
            page_number = self._last_page_number
            self._page_number_by_key[key] = page_number
            self._pages.setdefault(page_number, {})
        self._pages[page_number][key] = value
        self._changed_page_numbers.add(page_number)

    def mark_changed(self, key: Key) -> None:
        if (page_number := self._page_number_by_key.get(key)) is not None:
            self._changed_page_numbers.add(page_number)

    def __delitem__(self, key: Key) -> None:
        page_number = self._page_number_by_key.pop(key)
        del self._pages[page_number][key]
        if not self._pages[page_number]:
            del self._pages[page_number]
        self._changed_page_numbers.add(page_number)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._page_number_by_key)

    def __len__(self) -> int:
        return len(self._page_number_by_key)

    def pop_changed_pages(self) -> list[tuple[int, bytes | None]]:
        """Return the number and encoded content of each changed page. A deleted page has the content None."""
        page_numbers = self._changed_page_numbers
        self._changed_page_numbers = set()
        changed_pages = []
        for page_number in page_numbers:
            page = self._pages.get(page_number)
            changed_pages.append((page_number, _encode_page(page) if page else None))
        return changed_pages
