"""Functions that corrupt a disk queue. Each takes the paths of its segment files, oldest first."""

import random


def _overwrite_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _flip_bit(path, offset):
    _overwrite_bytes(path, offset, bytes([path.read_bytes()[offset] ^ 0x10]))


def _swap_contents(first_path, second_path):
    first_content = first_path.read_bytes()
    first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(first_content)


def _replace_with_directory(path):
    path.unlink()
    path.mkdir()


LOSSY_CORRUPTIONS = {
    "truncated last record": lambda paths: paths[-1].write_bytes(paths[-1].read_bytes()[:-9]),
    "truncated header": lambda paths: paths[-1].write_bytes(paths[-1].read_bytes()[:20]),
    "bit flipped in a body": lambda paths: _flip_bit(paths[1], 70),
    "bit flipped in a length": lambda paths: _flip_bit(paths[1], 37),
    "zeroed block": lambda paths: _overwrite_bytes(paths[1], 100, bytes(300)),
    "random bytes": lambda paths: paths[1].write_bytes(random.Random(1).randbytes(paths[1].stat().st_size)),
    "emptied file": lambda paths: paths[1].write_bytes(b""),
    "first file missing": lambda paths: paths[0].unlink(),
    "last file missing": lambda paths: paths[-1].unlink(),
    "files swapped": lambda paths: _swap_contents(paths[0], paths[1]),
    "file replaced by a directory": lambda paths: _replace_with_directory(paths[1]),
}
LOSSLESS_CORRUPTIONS = {
    "garbage after the end": lambda paths: paths[-1].write_bytes(paths[-1].read_bytes() + b"OPQ\x01" * 30),
    "corrupt cursor": lambda paths: paths[0].with_name("cursor").write_bytes(b"x" * 24),
    "cursor missing": lambda paths: paths[0].with_name("cursor").unlink(),
    "unrelated file": lambda paths: paths[0].with_name("core").write_bytes(b"x"),
}
