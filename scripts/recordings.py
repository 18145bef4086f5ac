"""Keeps the benchmarks' recordings, and makes large ones from small ones."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import benchlib
from benchlib import CACHE

SAMPLE, ROUND = 9, struct.pack("<IHH", 68, 0, 8)


def cached(name: str, program: Path, make: Callable[[Path], object]) -> Path:
    """A recording of `program` from the cache, which `make` writes if it is not there."""
    path = CACHE / "recordings" / f"{name}-{benchlib.digest([program])}.data"
    if not path.exists():
        benchlib.progress(f"Recording {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The type and the bytes of each record."""
    position = 0
    while position < len(data):
        kind, _, size = struct.unpack_from("<IHH", data, position)
        yield kind, data[position : position + size]
        position += size


def rewrite(source: Path, out: Path, change: Callable[[list[bytes], list[bytes]], Iterator[bytes]]) -> None:
    """Writes a perf file with what `change` makes of the other records and the samples of `source`."""
    data = source.read_bytes()
    start, size = struct.unpack_from("<QQ", data, 40)
    everything = list(records(data[start : start + size]))
    # Mappings and names, without the exit and the round markers.
    others = [record for kind, record in everything if kind in (1, 3, 10)]
    with out.open("wb") as file:
        file.write(data[:start])
        file.writelines(change(others, [record for kind, record in everything if kind == SAMPLE]))
        size = file.tell() - start
        file.seek(48)
        file.write(struct.pack("<Q", size) + bytes(48))


def at_time(sample: bytes, time: int) -> bytes:
    """A sample with its time replaced."""
    return sample[:24] + struct.pack("<Q", time) + sample[32:]


def repeated(source: Path, count: int) -> Callable[[Path], None]:
    """The samples of `source` over and over, a round to each thousand."""

    def change(others: list[bytes], samples: list[bytes]) -> Iterator[bytes]:
        yield from others
        (first,) = struct.unpack_from("<Q", samples[-1], 24)
        for n in range(count):
            yield at_time(samples[n % len(samples)], first + n * 250_000) + (
                ROUND if n % 1000 == 999 else b""
            )

    return lambda out: rewrite(source, out, change)


def as_pipe(source: Path) -> Callable[[Path], object]:
    """The records of `source` in the format of `perf record -o -`."""
    return lambda out: benchlib.run(["sh", "-c", 'perf inject -i "$0" -o - >"$1"', source, out])
