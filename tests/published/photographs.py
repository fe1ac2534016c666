"""What a kill would have left in a state dir, at each moment of a write."""

import hashlib
import itertools
import shutil


def files_of(folder, name, suffix=""):
    key = hashlib.sha256(name.encode()).hexdigest()[:32]
    return sorted(folder.glob(f"{key}.*{suffix}"))


def moments(fleet, prepare, *changes):
    """For each change, the names that stand for its moments, and a worker that has them all.

    Each moment is captured under a name of its own, so that one restart can try them all.
    """
    album, names = fleet.album, []
    subject, merged = *fleet.start(1, photographed=True), *fleet.start(1)
    merged.kill()
    cluster = fleet.connect(subject)
    for number, change in enumerate(changes):
        names.append([])
        for moment in itertools.count():
            names[-1].append(name := f"{number} {moment}")
            prepare(cluster, name)
            album.mkdir()
            change(cluster, name)
            photos = sorted(album.iterdir())
            for path in files_of(photos[moment], name):
                shutil.copy(path, merged.folder)
            shutil.rmtree(album)
            if name in cluster.published():
                cluster.unpublish(name)
            if moment == len(photos) - 1:
                break
    merged.start()
    return names, merged
