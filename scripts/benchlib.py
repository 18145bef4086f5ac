"""What the benchmark scripts share: building, running, paired timing and tables."""

import contextlib
import functools
import hashlib
import os
import platform
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn, TypeVar

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afdo-live"
CLANG = "clang-22"
CLANG_FLAGS = ("-g", "-gdwarf-4", "-fdebug-info-for-profiling")
MIB = 1 << 20

Command = Sequence[str | Path]
Key = TypeVar("Key")
Result = TypeVar("Result")


def fail(message: str) -> NoReturn:
    """Ends the script with a message and status 1."""
    sys.exit(f"{Path(sys.argv[0]).name}: {message}")


def progress(message: str) -> None:
    """Says what is going on, apart from the results on standard output."""
    print(message, file=sys.stderr, flush=True)


def run(command: Command, env: Mapping[str, str] | None = None) -> str:
    """Runs a command that must succeed, with `env` added to ours. Returns its standard output."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env={**os.environ, **(env or {})}
        )
    except FileNotFoundError:
        fail(f"{command[0]} is missing; run scripts/setup bench")
    if done.returncode != 0:
        fail(f"{shlex.join(map(str, command))} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


@functools.cache
def afdo_live() -> Path:
    """The program that $AFDO_LIVE names, or else an up-to-date release build."""
    if named := os.environ.get("AFDO_LIVE"):
        return Path(named).resolve()
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
    progress("Building afdo-live")
    run(
        [
            "cargo",
            "build",
            "--release",
            "--locked",
            "--manifest-path",
            ROOT / "Cargo.toml",
            "--target-dir",
            target,
        ]
    )
    return target / "release/afdo-live"


def build_program(name: str, compiler: str | Path, flags: Command = ()) -> Path:
    """Builds a program of tests/programs, or finds it in the cache."""
    return Path(run([ROOT / "scripts/build-program", name, compiler, *flags]).strip())


def workload(name: str, purpose: str) -> Path:
    """A test program's input: `purpose` is "train" for profiling, or "test" for timing."""
    return next((ROOT / "tests/programs" / name).glob(f"{purpose}.*"))


@contextlib.contextmanager
def scratch_cgroup() -> Iterator[Path]:
    """The path for a cgroup. If it has been made, it is removed at the end, once it is empty."""
    path = Path(run(["findmnt", "-nft", "cgroup2", "-o", "TARGET"]).strip()) / f"afdo-live-{os.getpid()}"
    try:
        yield path
    finally:
        if path.exists():
            while (path / "cgroup.procs").read_text():
                time.sleep(0.05)
            path.rmdir()


def in_cgroup(cgroup: Path, command: Command) -> Command:
    """A command that enters a cgroup, and then becomes `command`."""
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup, *command]


def digest(words: Command) -> str:
    """A cache key for a list of words. One that names a file stands for the file's contents."""
    parts = (Path(word).read_bytes() if Path(word).is_file() else os.fsencode(word) for word in words)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def similarity(base: Path, other: Path) -> float:
    """The percentage by which two LLVM profiles are similar, as LLVM measures it."""
    report = run(["llvm-profdata-22", "overlap", "--sample", base, other])
    return float(re.findall(r"Whole program profile similarity: ([\d.]+)%", report)[0])


def read_callgrind(path: Path, binary: str) -> tuple[Counter[int], Counter[tuple[int, int]]]:
    """Executions by link address, and calls by site and callee, inside `binary`."""
    executions: Counter[int] = Counter()
    calls: Counter[tuple[int, int]] = Counter()
    fields: dict[str, str] = {}
    has_lines = True
    with path.open(errors="replace") as lines:
        for line in lines:
            if not line.startswith("0x"):
                if line.startswith("positions:"):
                    has_lines = "line" in line
                key, _, value = line.rstrip("\n").partition("=")
                fields[key] = value
                continue
            address, *rest = line.split()
            cost = rest[has_lines:]
            # A `calls` line, and a `cob` line for a callee in another object, describe the next cost alone.
            call, callee_object = fields.pop("calls", None), fields.pop("cob", fields["ob"])
            if fields["ob"] != binary:
                continue
            if call is None:
                executions[int(address, 16)] += int(cost[0]) if cost else 0
            elif callee_object == binary:
                count, target, *_ = call.split()
                calls[int(address, 16), int(target, 16)] += int(count)
    return executions, calls


@dataclass(frozen=True)
class Usage:
    """What one run of a command took, with the children that it waited for."""

    wall: float
    """Seconds from start to end."""
    cpu: float
    """Seconds of user and system time."""
    peak_rss: int
    """Bytes, in the largest process, mapped files included."""


def measure(command: Command, stdin: IO[bytes] | int = subprocess.DEVNULL) -> Usage:
    """Runs a command that must succeed, and discards its output."""
    # A child starts with its parent's peak RSS, so the small `time` program stands between Python and it.
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile("w+", errors="replace") as errors:
        wrapped = ["/usr/bin/time", "--format=%M", f"--output={peak.name}", *command]
        start = time.perf_counter()
        child = subprocess.Popen(wrapped, stdin=stdin, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode != 0:
            errors.seek(0)
            fail(f"{shlex.join(map(str, command))} ended with status {child.returncode}:\n{errors.read()}")
        return Usage(wall, usage.ru_utime + usage.ru_stime, int(peak.read()) * 1024)


def paired_rounds(contenders: Mapping[Key, Callable[[], Result]], rounds: int) -> dict[Key, list[Result]]:
    """Runs every contender once a round, in a new order each time, so that drift hits all alike."""
    results: dict[Key, list[Result]] = {key: [] for key in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for key in shuffler.sample(list(contenders), len(contenders)):
            results[key].append(contenders[key]())
    return results


@dataclass(frozen=True)
class Estimate:
    """A median with a range around it. Formats as `1.25 (1.20 to 1.31)`, given `.2f`."""

    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def spread(values: Iterable[float]) -> Estimate:
    """The median, the least and the greatest."""
    ordered = sorted(values)
    return Estimate(statistics.median(ordered), ordered[0], ordered[-1])


def interval(values: Iterable[float]) -> Estimate:
    """The median and its 95% confidence interval, by the bootstrap."""
    sample = list(values)
    chooser = random.Random(0)
    medians = sorted(statistics.median(chooser.choices(sample, k=len(sample))) for _ in range(2000))
    return Estimate(statistics.median(sample), medians[50], medians[-51])


def ratio(numerators: Iterable[float], denominators: Iterable[float]) -> Estimate:
    """The median ratio within a round, and its 95% confidence interval."""
    return interval(a / b for a, b in zip(numerators, denominators, strict=True))


def speed_up(before: Iterable[float], after: Iterable[float]) -> Estimate:
    """How much more work is done in the same time, as a fraction, from the times of paired rounds."""
    return interval(a / b - 1 for a, b in zip(before, after, strict=True))


def machine() -> str:
    """The hardware and kernel, to quote beside a figure."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{models[0]}, {len(os.sched_getaffinity(0))} CPUs, Linux {platform.release()}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table that also lines up on a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
