import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otelproc.slurm.gres import parse_gpu_shares, parse_node_gres

NODE_GRES = parse_node_gres("gpu:a100:4(S:0-1),gpu:h100:4(S:0,1),shard:a100:32,mps:800")
SHARES_BY_DETAIL = {
    "gpu:a100:4(IDX:1,3-5)": {1: 1, 3: 1, 4: 1, 5: 1},
    "gpu:a100:1(IDX:2),gpu:h100:1(IDX:6)": {2: 1, 6: 1},
    "gpu:a100:1(IDX:2),gpu:h100:0(IDX:)": {2: 1},
    "gpu(IDX:0-1)": {0: 1, 1: 1},
    "nic:1(IDX:0),gpu:1(IDX:7),bandwidth(CNT:4)": {7: 1},
    "gpu_mem:1(IDX:3)": {},
    "shard:2(IDX:0)": {0: 0.5},
    "mps:25(IDX:3)": {3: 0.25},
    "shard:3(0/4,0/4,0/4,0/4,0/4,3/4,0/4,0/4)": {5: 0.75},
    "": {},
    "gpu(CNT:2)": None,
    "gpu:2": None,
    "gpu:1(IDX:N/A)": None,
    "gpu:1(IDX:0-99999999999)": None,
}


@pytest.mark.parametrize(("detail", "expected"), SHARES_BY_DETAIL.items())
def test_gres_detail_is_parsed_into_gpu_shares(detail, expected):
    assert parse_gpu_shares(detail, NODE_GRES) == expected


def test_node_gres_is_parsed_into_a_type_per_index():
    assert NODE_GRES.gpu_types == ("a100",) * 4 + ("h100",) * 4


@given(st.sets(st.integers(0, 63), min_size=1))
def test_any_set_of_indices_round_trips(indices):
    groups = itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    assert set(parse_gpu_shares(f"gpu:x:{len(indices)}(IDX:{text})", NODE_GRES)) == indices


@given(
    st.lists(st.sampled_from(["gpu", "shard", ":", "(", ")", "IDX:", "CNT:", ",", "-", "/", "0", "7", "x"]))
)
def test_arbitrary_text_yields_valid_shares_or_none(tokens):
    shares = parse_gpu_shares("".join(tokens), NODE_GRES) or {}
    for index, share in shares.items():
        assert index >= 0
        assert 0 < share <= 1
