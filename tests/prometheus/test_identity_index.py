"""The identity index against a dictionary of sets."""

import random
from collections import defaultdict

from otelproc.prometheus.identity_index import IdentityIndex


def test_index_agrees_with_dictionary_after_random_changes():
    rng = random.Random(1)
    identities = [rng.randbytes(12) for _ in range(20_000)]
    index = IdentityIndex()
    identities_by_row = {}
    for _ in range(6000):
        row = rng.randrange(3000)
        if row in identities_by_row:
            index.remove_row(identities_by_row.pop(row), row)
        else:
            identities_by_row[row] = rng.sample(identities, 20)
            index.add_row(identities_by_row[row], row)
    expected_rows = defaultdict(list)
    for row, row_identities in sorted(identities_by_row.items()):
        for identity in row_identities:
            expected_rows[identity].append(row)
    assert index.identity_count == len(expected_rows)
    assert all(sorted(index.find_rows(identity)) == expected_rows[identity] for identity in identities)
