"""A small ext4 file system on a loop device, which can be filled and frozen. It needs root."""

import errno
import os
import subprocess

# A process of its own owns the mount, so that the disk is thawed and unmounted even if its user is killed.
# It freezes its working directory, and only once that is the new file system, so it can freeze no other.
KEEPER = """
trap '' HUP INT TERM PIPE
image=$1.img
mkdir "$1" && fallocate -l "$2" "$image" || exit
mkfs.ext4 -q -m 0 -b 4096 -E nodiscard,lazy_itable_init=0 "$image" >&2 &&
    device=$(losetup --find --show --direct-io=on "$image")
rm "$image"  # its space returns when the device is detached
[ "$device" ] || exit
mount "$device" "$1"
losetup --detach "$device"  # takes effect at the unmount
mountpoint -q "$1" && cd "$1" || exit
echo mounted
while read -r seconds; do
    fsfreeze --freeze . || break
    sleep "$seconds"
    fsfreeze --unfreeze .
    echo thawed
done
cd / && umount --lazy "$1"
"""


class LoopDisk:
    def __init__(self, path, size):
        self.path, self._size, self._filler = path, size, path / "filler"

    def __enter__(self):
        self._keeper = subprocess.Popen(
            ["sh", "-c", KEEPER, "sh", self.path, str(self._size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._expect("mounted")
        return self

    def __exit__(self, *_):
        self._keeper.communicate()

    def free_bytes(self):
        stats = os.statvfs(self.path)
        return stats.f_bavail * stats.f_frsize

    def fill(self):
        """Takes every block that is free now."""
        with self._filler.open("ab") as filler:
            piece = self._size
            while piece:
                try:
                    os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, piece)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    piece //= 2

    def free(self):
        self._filler.unlink(missing_ok=True)

    def freeze(self, seconds):
        """Makes every write wait for this long, and returns after the thaw."""
        print(seconds, file=self._keeper.stdin, flush=True)
        self._expect("thawed")

    def _expect(self, word):
        if self._keeper.stdout.readline().strip() != word:
            self._keeper.communicate()
            raise RuntimeError(f"{self.path} was not {word}. That needs root and a free loop device.")
