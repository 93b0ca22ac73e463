import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.launchers.hosts import assign_ranks, discover_hosts, parse_hosts, rank_count, read_hostfile
from hvdtrain.launchers.rendezvous import rank_variables

CLEAN = "gpu-1.lab slots=4\n10.0.0.2 slots=2\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"gpu-1.lab:4\n10.0.0.2 : 2",
        "# Zoë's rack\n\n  gpu-1.lab\tslots = 4  max_slots=8 # new\n10.0.0.2\u00a0Slots=2\n\n".encode(),
        b"gpu-1.lab cpu=4\n10.0.0.2 max-slots=2\n",
        b"gpu-1.lab slots=3\n10.0.0.2\n10.0.0.2\ngpu-1.lab\n",
    ],
)
def test_hostfiles_as_people_write_them(tmp_path, content):
    (path := tmp_path / "hosts").write_bytes(content)
    assert list(read_hostfile(path).items()) == [("gpu-1.lab", 4), ("10.0.0.2", 2)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("b slot=4", "Did you mean slots?"),
        ("b slots=0", "at least 1, not '0'"),
        ("b:two", "not 'two'"),
        ("b:2 slots=4", "twice"),
        ("b c", "'c' is not understood"),
        ("-oProxyCommand=x", "is not a host name"),
        ("b;true", "is not a host name"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, line, complaint):
    (path := tmp_path / "hosts").write_text(f"a slots=1\n{line}\n")
    with pytest.raises(InputError, match=f"hosts, line 2: .*{re.escape(complaint)}"):
        read_hostfile(path)


def test_a_list_with_no_host_is_refused():
    with pytest.raises(InputError, match="names no host"):
        parse_hosts(" , ")


def test_a_discovery_script_is_read_and_its_failure_is_reported(tmp_path):
    (script := tmp_path / "find hosts").write_text("#!/bin/sh\necho a:2; echo me@b\n")
    with pytest.raises(InputError, match="chmod"):
        discover_hosts(script)
    script.chmod(0o755)
    assert discover_hosts(script) == {"a": 2, "me@b": None}
    script.write_text("#!/bin/sh\necho a:2; echo token expired >&2; exit 3\n")
    with pytest.raises(InputError, match=r"status 3\. token expired"):
        discover_hosts(script)


@pytest.mark.parametrize(
    ("listed", "gpus", "ranks", "expected"),
    [
        ("a:4,b:4", {}, None, "a:4,b:4"),
        ("a:4,b:4,c:4", {}, 6, "a:4,b:2"),
        ("a,b", {"a": 8, "b": 4}, None, "a:8,b:4"),
        ("a:2,b", {"a": 8, "b": 4}, None, "a:2,b:4"),
        ("a,b", {}, None, "a:1,b:1"),
        ("a,b", {}, 5, "a:3,b:2"),
        ("a:1,b:1", {}, 5, "a:1,b:1"),
    ],
)
def test_ranks_fill_the_hosts_in_order(listed, gpus, ranks, expected):
    assert ",".join(map(str, assign_ranks(parse_hosts(listed), gpus, ranks))) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=5))
def test_gloo_ranks_are_numbered_as_horovodrun_numbers_them(slots):
    theirs = pytest.importorskip("horovod.runner.common.util.hosts")
    hosts = assign_ranks({f"host{index}": count for index, count in enumerate(slots)}, {}, None)
    expected = theirs.get_host_assignments(theirs.parse_hosts(",".join(map(str, hosts))), rank_count(hosts))
    ours = rank_variables([index for index, count in enumerate(slots) for _ in range(count)])
    assert ours == [{f"HOROVOD_{key.upper()}": str(value) for key, value in vars(slot).items()} for slot in expected]
