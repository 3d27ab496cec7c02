import pytest

from okazu.host.hardware import cgroup_limits

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    "sys/fs/cgroup/pod/memory.max": "9000",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/box/memory.max": "4000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
}
UNLIMITED = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}


@pytest.mark.parametrize(
    ("files", "limits"),
    [(VERSION_2, (2.5, 4000)), (VERSION_1, (2.5, 4000)), (UNLIMITED, (None, None))],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_limits(tmp_path) == limits
