import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from otelproc.slurm.hostlist import HostlistError, expand_hosts

SCONTROL_EXPANSIONS = {
    "gpu[03,01-02]": "gpu03 gpu01 gpu02",
    "n[08-10]": "n08 n09 n10",
    "n[8-010]": "n8 n9 n10",
    "r[1-2]n[1-2]": "r1n1 r1n2 r2n1 r2n2",
    "a[1-2]-ib": "a1-ib a2-ib",
    "a,b a,worker-[1,0]": "a b a worker-1 worker-0",
    "": "",
}


@pytest.mark.parametrize(("text", "hosts"), SCONTROL_EXPANSIONS.items())
def test_expansion_preserves_order_and_duplicates_like_scontrol(text, hosts):
    assert expand_hosts(text) == hosts.split()


@given(st.sets(st.from_regex(r"(gpu|r[12]n|a-)[0-9]{1,3}", fullmatch=True), max_size=30))
def test_clustershell_hostlist_expands_to_the_original_hosts(hosts):
    assert sorted(expand_hosts(str(NodeSet.fromlist(hosts)))) == sorted(hosts)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("n[3-1]", "descending"),
        ("n[1-2", "brackets"),
        ("n[[1]]", "brackets"),
        ("n[a]", "not a number"),
        ("n[1-999999999999]", "more than 200,000"),
        ("n" + "[1-9]" * 40, "more than 200,000"),
        ("n" * 100_000, "longer"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_hostlist_raises_a_specific_error(text, expected_message):
    with pytest.raises(HostlistError, match=expected_message):
        expand_hosts(text)
