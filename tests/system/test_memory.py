from tenset.system.memory import available_bytes


def test_the_limit_of_any_group_above_the_process_bounds_its_memory(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n")
    write("proc/self/cgroup", "0::/outer/inner\n")
    write("sys/fs/cgroup/outer/inner/memory.max", "max\n")
    assert available_bytes(tmp_path) == 8000 << 10
    write("sys/fs/cgroup/outer/memory.max", "5000000\n")
    assert available_bytes(tmp_path) == 5_000_000
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000000\n")
    assert available_bytes(tmp_path) == 4_000_000
