"""Read all of an HDF5 file under caps on time and memory, and print a verdict.

hdf5.py runs this file as a script in a child process, so it imports nothing from the package.
"""

import io
import math
import os
import signal
import sys
from typing import Any

APPROVED = "kerastorch approves"
REFUSED = "kerastorch refuses:"

MAX_DEPTH = 64
MAX_OBJECTS = 100_000
MAX_EXPANSION = 100
FREE_BYTES = 64 << 20


def byte_budget(file_size: int) -> int:
    """How many bytes a file of this size may stand for."""
    return max(FREE_BYTES, MAX_EXPANSION * file_size)


class Refusal(Exception):
    """The file is readable, but holds something that is not allowed."""


class Walk:
    """One pass over every link, attribute and dataset."""

    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self.bytes_left = byte_budget(file_size)
        self.objects = 0
        self.groups: set[Any] = set()
        self.place = "/"

    def visit(self, node: Any, path: str, depth: int) -> None:
        import h5py

        self.place = path or "/"
        self.objects += 1
        if depth > MAX_DEPTH or self.objects > MAX_OBJECTS:
            raise Refusal(f"it is past the limit of {MAX_DEPTH} levels of nesting or {MAX_OBJECTS:,} objects")
        allow_seconds(2)
        for name in node.attrs:
            allow_seconds(2)
            attribute = node.attrs.get_id(name)
            self.spend(math.prod(attribute.shape or ()) * attribute.dtype.itemsize)
            self.spend_on_strings(node.attrs[name])
        if isinstance(node, h5py.Dataset):
            self.visit_dataset(node)
        elif isinstance(node, h5py.Group):
            if node.id in self.groups:
                raise Refusal("it links to one group twice")
            self.groups.add(node.id)
            for name in node:
                self.place = f"{path}/{name}"
                if not isinstance(node.get(name, getlink=True), h5py.HardLink):
                    raise Refusal("it has a soft or external link, which is never followed")
                self.visit(node[name], self.place, depth + 1)

    def visit_dataset(self, dataset: Any) -> None:
        from h5py import h5z

        if dataset.external:
            raise Refusal("it keeps data in external storage, which is never read")
        if dataset.is_virtual:
            raise Refusal("it has a virtual dataset, which is never read")
        settings = dataset.id.get_create_plist()
        filters = {settings.get_filter(index)[0] for index in range(settings.get_nfilters())}
        if filters - {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF}:
            raise Refusal("it needs a compression plug-in, which is never loaded")
        size = math.prod(dataset.shape or ()) * dataset.dtype.itemsize
        self.spend(max(size, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize))
        offset = dataset.id.get_offset()
        if offset is None or dataset.dtype.kind not in "biuf" or not dataset.dtype.isnative or size < 1 << 20:
            allow_seconds(2 + size / 1e7)
            self.spend_on_strings(dataset[()])
        elif offset + size > self.file_size:  # Plain numbers are only copied: no need to read them twice.
            raise Refusal("it is truncated or damaged")

    def spend(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise Refusal(
                f"its {self.file_size:,} bytes stand for more than the size limit of {byte_budget(self.file_size):,}"
            )

    def spend_on_strings(self, value: Any) -> None:
        """Count data of variable length, whose size is known only once it is read."""
        items = value.flat if getattr(value, "dtype", None) == "O" else [value]
        self.spend(sum(len(item) for item in items if isinstance(item, str | bytes)))


def allow_seconds(seconds: float) -> None:
    """End the process unless called again in time. It counts processor time, so a busy machine refuses no file."""
    if sys.platform == "win32":
        import faulthandler

        faulthandler.dump_traceback_later(10 * seconds, exit=True)
    else:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def cap_memory(extra: int) -> None:
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as status:
            cap = int(status.read().split()[0]) * resource.getpagesize() + extra
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(path: str) -> str:
    import h5py

    content = sys.stdin.buffer.read()
    walk = Walk(len(content) if path == "-" else os.path.getsize(path))
    cap_memory(2 * walk.bytes_left + (256 << 20))
    allow_seconds(2)
    try:
        with h5py.File(io.BytesIO(content) if path == "-" else path, "r", locking=False) as file:
            walk.visit(file["/"], "", 0)
    except Refusal as refusal:
        return f"{REFUSED} {refusal} (at {walk.place[:200]!r})."
    except Exception as error:
        return f"{REFUSED} it is truncated or damaged (at {walk.place[:200]!r}: {error})."
    return APPROVED


if __name__ == "__main__":
    sys.stdout.buffer.write(main(sys.argv[1]).encode(errors="replace"))
