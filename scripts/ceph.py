"""A large input: Debian's ceph-osd, which has over 600 MB of C++ debug information, and a recording of it.

The recording is made up from the binary's real instructions, so that it needs no cluster and reaches
nearly every unit.
"""

import bisect
import os
import random
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchlib import CACHE, progress, run

HOME = CACHE / "large"
BINARY = HOME / "root/usr/bin/ceph-osd"
RECORDING = HOME / "perf.data"
LOAD_ADDRESS = 0x5555_0000_0000
SAMPLES, DEPTH, HOT_FUNCTIONS = 20_000, 32, 5_000

# Samples hold an address, a thread and a stack of any branches in user space.
ATTR = struct.pack("<IIQQQ40xQ48x", 0, 128, 0, 100_000, 0x803, 0x9)
DATA_OFFSET = 104 + len(ATTR) + 16


def unpack(package: str, member: str) -> None:
    """Downloads a package, and keeps one file of it."""
    if (HOME / "root" / member).exists():
        return
    progress(f"Downloading {package}")
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        run(["env", "-C", scratch, "apt-get", "download", package])
        run(["dpkg", "-x", next(Path(scratch).glob("*.deb")), scratch])
        os.renames(Path(scratch, member), HOME / "root" / member)


def fetch() -> Path:
    """Unpacks the binary and its debug file, and returns the path of the second."""
    unpack("ceph-osd", "usr/bin/ceph-osd")
    build_id = re.findall(r"Build ID: (\w+)", run(["readelf", "-n", BINARY]))[0]
    member = f"usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    unpack("ceph-osd-dbg", member)
    return HOME / "root" / member


def taken_branches(debug_file: Path) -> Iterator[tuple[int, int]]:
    """A random walk through the code. Where it cannot know a target, it goes to some hot function."""
    listing = run(["llvm-objdump-22", "-d", "-j", ".text", "--no-show-raw-insn", BINARY])
    pattern = r"^ *(\w+):\s+(?:notrack\s+)?(j\w+|call|ret)\S*(?:\t0x(\w+))?"
    branches = [
        (int(at, 16), kind, int(to or "0", 16)) for at, kind, to in re.findall(pattern, listing, re.M)
    ]
    places = [at for at, _, _ in branches]
    symbols = re.findall(r"^(\w+) \w+ [tTW] [^.\n]+$", run(["nm", "-nS", debug_file]), re.M)
    chooser = random.Random(0)
    hot = chooser.sample([at for at in (int(text, 16) for text in symbols) if at < places[-1]], HOT_FUNCTIONS)
    index = 0
    while True:
        source, kind, target = branches[index]
        if kind not in ("jmp", "jmpq", "call", "ret") and chooser.random() < 0.5:
            index += 1
            continue
        if not places[0] <= target <= places[-1]:
            target = chooser.choice(hot)
        yield source, target
        index = bisect.bisect_left(places, target)


def record(kind: int, body: bytes) -> bytes:
    """One record of perf's format, from user space."""
    body += bytes(-len(body) % 8)
    return struct.pack("<IHH", kind, 2, 8 + len(body)) + body


def write_recording(path: Path, debug_file: Path) -> None:
    """Writes samples with branch stacks as a perf.data file."""
    progress("Making the recording")
    segments = re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ R E", run(["readelf", "-lW", BINARY]))
    offset, address, size = (int(field, 16) for field in segments[0])
    mapping = struct.pack("<IIQQQ24xII", 1, 1, LOAD_ADDRESS + address, size + -size % 4096, offset, 5, 2)
    parts = [record(10, mapping + os.fsencode(BINARY) + b"\0")]
    walk = taken_branches(debug_file)
    for _ in range(SAMPLES):
        stack = [[LOAD_ADDRESS + end for end in next(walk)] for _ in range(DEPTH)][::-1]
        entries = b"".join(struct.pack("<QQQ", *branch, 0) for branch in stack)
        parts.append(record(9, struct.pack("<QIIQ", stack[0][1], 1, 1, DEPTH) + entries))
    data, attr = b"".join(parts) + record(68, b""), ATTR + bytes(16)
    header = struct.pack("<8s6Q48x", b"PERFILE2", 104, len(attr), 104, len(attr), DATA_OFFSET, len(data))
    path.write_bytes(header + attr + data)


def prepare() -> Path:
    """Puts the binary, its debug file and the recording in the cache. Returns the debug file's path."""
    debug_file = fetch()
    if not RECORDING.exists():
        write_recording(RECORDING, debug_file)
    return debug_file
