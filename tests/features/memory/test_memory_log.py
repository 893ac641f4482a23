import gzip

import pytest

from rankbook._features.memory.log import log_memory, read_memory_log

MIB = 2**20


def entry(i, reserved=5120.0, prefix="", unit="MiB"):
    a, b, c = (size / (1024 if unit == "GiB" else 1) for size in (2048, 3072, reserved))
    return (
        f"{prefix}iter:  {i}\n{prefix}memory ({unit}) | allocated: {a} | max allocated: {b} "
        f"| reserved: {c} | max reserved: {c}\n"
    )


def reserved(log):
    return {
        rank: [(sample.time, sample.reserved / MIB) for sample in samples]
        for rank, samples in log.memory.items()
    }


def test_climbing_reserved_is_diagnosed_and_drawn():
    log = read_memory_log("".join(entry(i, 5120 + 256 * i) for i in range(100)), device_gib=64)
    (finding,) = log.findings
    assert "reserved memory grows by 256.0 MiB per iteration" in finding.message
    assert "about 140 more iterations" in finding.message
    assert log.figure.layout.xaxis.title.text == "iteration"


def test_a_flat_log_says_so():
    log = read_memory_log("".join(entry(i) for i in range(100)))
    assert log.findings == []
    assert "No steady growth" in repr(log)


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank{}]:",
        "[default{}]:",
        "rank {}: ",
        "[{}] ",
        "{}: ",
        "[1,{}]<stdout>:",
        "[Rank {}] ",
        "2025-01-02 10:00:00,123 INFO [77] rank={} ",
        "\x1b[32m[rank{}]\x1b[0m ",
        "",
    ],
)
def test_interleaved_ranks(prefix):
    text = "loading\n"
    for i in (7, 8):
        a = entry(i, 5120, prefix.format(0)).splitlines(keepends=True)
        b = entry(i, 6144, prefix.format(1), "GiB").splitlines(keepends=True)
        text += a[0] + b[0] + "time/iter: 12 ms, max_iter=3\n" + a[1] + b[1]
    assert reserved(read_memory_log(text.replace("\n", "\r\n"))) == {
        0: [(7, 5120), (8, 5120)],
        1: [(7, 6144), (8, 6144)],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (entry(3).splitlines()[1], {0: [(0, 5120)]}),
        (
            entry(3).replace("5120", "5,120").replace("MiB", "MB").replace(" ", "\xa0"),
            {0: [(3, 5120)]},
        ),
        ((entry(3) * 2).replace("\n", ""), {0: [(3, 5120)], 1: [(3, 5120)]}),
        (f"[stdout:2]\n{entry(3)}[stdout:0]\n{entry(4)}", {0: [(4, 5120)], 2: [(3, 5120)]}),
        (entry(5, prefix="[1]") + entry(0, prefix="[1]"), {1: [(5, 5120), (6, 5120)]}),
    ],
    ids=["one line", "separators", "run together", "sections", "new epoch"],
)
def test_other_forms(text, expected):
    assert reserved(read_memory_log(text)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file(tmp_path, encoding):
    path = tmp_path / "train.log"
    path.write_text(entry(1), encoding)
    assert reserved(read_memory_log(path)) == reserved(read_memory_log(str(path)))
    assert reserved(read_memory_log(path)) == {0: [(1, 5120)]}


def test_a_line_that_breaks_off_is_skipped_and_reported():
    log = read_memory_log(entry(1) + entry(2)[:-5])
    assert reserved(log) == {0: [(1, 5120)]}
    assert "Skipped 1 unreadable memory line, from line 4" in repr(log)


@pytest.mark.parametrize("text", ["", "iter: 1\nloss 0.3\n", entry(1).replace(".", ",")])
def test_a_log_with_no_memory_lines(text):
    with pytest.raises(ValueError, match="no memory lines"):
        read_memory_log(text)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match="'nowhere' is not a file"):
        read_memory_log("nowhere")


def test_an_unknown_unit():
    with pytest.raises(ValueError, match="'bytes'"):
        log_memory(1, unit="bytes")


def test_what_a_rank_prints_is_read_back(labs):
    code = """
import rankbook
kept = []
for i in range(20):
    kept.append(torch.zeros(2**18))
    rankbook.log_memory(i, unit="gib" if i % 2 else "MIB")
del kept
"""
    printed = labs(4).run(code, on=[1], memory=True).stdout[1]
    assert printed.startswith("iter:  0\nmemory (MiB) | allocated: ")
    samples = read_memory_log(printed).memory[0]
    assert samples[19].allocated - samples[0].allocated == pytest.approx(19 * MIB, abs=1024)


def process(iterations, levels, prefixes=("[rank0]:",), peak=None):
    """What one run of a job logs. Its peaks are true, unless they are fixed at `peak`."""
    text, most = "", 0
    for i, level in zip(iterations, levels, strict=False):
        most = max(most, level)
        top = peak or most + 500
        sizes = f"{level} | max allocated: {top} | reserved: {top} | max reserved: {top}"
        text += "".join(f"{p}iter: {i}\n{p}memory (MiB) | allocated: {sizes}\n" for p in prefixes)
    return text


RISING, FLAT = range(1000, 9000, 100), [1000] * 80


@pytest.mark.parametrize("prefixes", [("[rank0]:",), ("[0]", "[1]"), ("",), ("", "")])
@pytest.mark.parametrize(
    ("runs", "peak"),
    [
        pytest.param([(range(40), RISING), (range(3), RISING)], None, id="from the start"),
        pytest.param([(range(40), RISING), (range(3), RISING)], 9000, id="constant peaks"),
        pytest.param([(range(40), RISING), (range(30, 70), FLAT)], None, id="from a checkpoint"),
        pytest.param([(range(40), RISING), (range(30, 40), FLAT)], 9000, id="as far, from there"),
        pytest.param([(range(40), RISING), (range(40, 45), RISING)], None, id="at the next step"),
        pytest.param([(range(60), FLAT), (range(30), RISING)], None, id="in the second run"),
        pytest.param([(range(n), RISING) for n in (30, 34, 20)], None, id="again and again"),
    ],
)
def test_a_restart_keeps_the_leak(runs, peak, prefixes):
    log = read_memory_log("".join(process(*run, prefixes, peak) for run in runs))
    (finding,) = log.findings
    assert finding.ranks == tuple(log.memory) == tuple(range(len(prefixes)))
    assert "100.0 MiB per iteration" in finding.message
    assert "restarted" in repr(log)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(process([*range(30)] * 3, [*RISING[:30]] * 3), id="freed after each epoch"),
        pytest.param(process([*range(30)] * 3, [*RISING[:30], *[3900] * 60]), id="a cache fills"),
        pytest.param(process(range(90), [*RISING[:30]] * 3), id="sawtooth"),
        pytest.param(process(range(40), FLAT) + process(range(40), [3000] * 40), id="larger batch"),
    ],
)
def test_what_only_looks_like_a_leak_before_a_restart(text):
    assert read_memory_log(text).findings == []


@pytest.mark.parametrize("prefixes", [("[rank0]:",), ("",), ("", "")])
@pytest.mark.parametrize("lengths", [(30, 30), (40, 40, 40), (40, 40, 7), (50, 47, 49, 20)])
def test_epochs_that_free_their_memory_below_a_peak_from_the_start(lengths, prefixes):
    log = read_memory_log("".join(process(range(n), RISING, prefixes, 20_000) for n in lengths))
    assert (log.findings, list(log.memory)) == ([], list(range(len(prefixes))))
    assert "taken for the epochs of one process" in repr(log)


@pytest.mark.parametrize("prefix", ["[rank0]:", ""])
def test_equally_long_runs_whose_peaks_fall_are_no_epochs(prefix):
    log = read_memory_log(process(range(40), RISING, [prefix]) * 3)
    assert [finding.kind for finding in log.findings] == ["leak"]


def test_a_restart_that_could_be_an_epoch_says_so():
    for peak in (None, 9000):
        said = repr(read_memory_log("".join(process(range(n), RISING, peak=peak) for n in (40, 3))))
        assert ("If a new epoch began there" in said) == bool(peak)


def test_a_leak_across_short_epochs():
    log = read_memory_log(process([*range(5)] * 10, RISING))
    assert ([finding.kind for finding in log.findings], log.notes) == (["leak"], [])


def test_a_short_log_is_not_called_well():
    said = repr(read_memory_log(process(range(10), RISING)))
    assert ("Not checked for leaks" in said, "No steady growth" in said) == (True, False)


@pytest.mark.parametrize(
    "data",
    [gzip.compress(entry(1).encode()), *map(entry(1).encode, ["utf-16", "utf-16-le"])],
    ids=["gzip", "utf-16", "utf-16-le"],
)
def test_a_file_that_is_not_text(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(ValueError, match="not UTF-8 text"):
        read_memory_log(tmp_path / "log")


def test_a_fall_of_the_allocated_peak_alone_is_pointed_out():
    line = "iter: {}\nallocated: {} | max allocated: {} | reserved: 9000 | max reserved: 9000\n"
    sizes = [1000 + 100 * (step % 40) for step in range(45)]
    text = "".join(line.format(step, size, size + 500) for step, size in enumerate(sizes))
    log = read_memory_log(text.replace("\nalloc", "\nmemory (MiB) | alloc"))
    assert log.findings == []
    assert "If the job was restarted there" in log.notes[0]
