"""A disk that loses what was not synced. `power_loss.c` is the half inside the service."""

import os
import random
import subprocess
from pathlib import Path

SECTOR_BYTES = 4096


class Disk:
    """One service's disk. Create it while the service's folder does not exist."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        assert not folder.exists()
        self.folder = folder
        self.shadow = scratch / "shadow"
        self.shadow.mkdir()
        library, source = scratch / "power_loss.so", Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        subprocess.run(["cc", *flags, "-o", library, source], check=True)
        self.environment = {
            "LD_PRELOAD": str(library),
            "POWER_ROOT": str(folder),
            "POWER_SHADOW": str(self.shadow),
        }

    def fail_at(self, point: str) -> None:
        (self.shadow / "point").write_text(point)

    def hang(self) -> None:
        """No sync returns any more, because each first opens this pipe."""
        os.mkfifo(self.shadow / "point")

    def drop_unsynced(self, dice: random.Random | None) -> None:
        """Drops what was not synced. With `dice`, some such sectors survive, as on a real disk."""
        crashed = self.folder.rename(self.folder.with_suffix(".crashed"))
        current = {path.stat().st_ino: path for path in crashed.rglob("*")}

        def synced(inode: int) -> bytes:
            path = self.shadow / str(inode)
            return path.read_bytes() if path.exists() else b""

        def put_back(folder: Path, inode: int) -> None:
            folder.mkdir()
            for line in synced(inode).decode().splitlines():
                is_folder, number, name = line.split(" ", 2)
                if is_folder == "1":
                    put_back(folder / name, int(number))
                    continue
                contents = bytearray(synced(int(number)))
                if dice and int(number) in current:
                    latest = current[int(number)].read_bytes()
                    for start in range(0, len(latest), SECTOR_BYTES):
                        if dice.random() < 0.5:
                            contents.extend(bytes(max(0, start - len(contents))))
                            sector = latest[start : start + SECTOR_BYTES]
                            contents[start : start + len(sector)] = sector
                (folder / name).write_bytes(contents)

        put_back(self.folder, crashed.stat().st_ino)
