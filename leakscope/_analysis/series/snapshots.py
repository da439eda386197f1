"""The snapshots of a run as series, one for each path."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from leakscope._model.records import Holding, HostState, Snapshot
from leakscope._model.run import Run

_MOST_SNAPSHOTS = 240


def bytes_by_device(holdings: Iterable[Holding]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for holding in holdings:
        sizes["cpu"] += holding.object_bytes
        for group in holding.tensors:
            sizes[group.device] += group.bytes
        if holding.graph is not None:
            sizes["cpu"] += holding.graph.host_bytes
            for group in holding.graph.saved:
                sizes[group.device] += group.bytes
    return sizes


def _chosen(snapshots: list[Snapshot]) -> set[int]:
    """Those of distinct steps; of very many, an even spread and all of the last few."""
    by_step = {each.step: index for index, each in enumerate(snapshots) if not each.off_beat}
    ordered, last = [], -1
    for step, index in sorted(by_step.items()):
        if index > last and step > 0:
            ordered.append(last := index)
    stride = -(-len(ordered) // _MOST_SNAPSHOTS) or 1
    return {*ordered[::stride], *ordered[-_MOST_SNAPSHOTS // 6 :]}


class History:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.steps: list[int] = []
        self.holdings: list[dict[int, Holding]] = []
        self.hosts: list[HostState] = []
        self.walked: list[Counter[str]] = []  # all that each snapshot found from the user's roots
        self.library: set[int] = set()  # paths that are walked only once a search has found them
        self.cut_short = False
        self.changes: Counter[int] = Counter()
        self.children: defaultdict[int | None, list[int]] = defaultdict(list)
        for path in run.paths.values():
            self.children[path.parent].append(path.id)
            if path.role == "library" or path.parent in self.library:
                self.library.add(path.id)
        chosen = _chosen(run.all(Snapshot))
        for index, (snapshot, holdings) in enumerate(run.snapshots()):
            self.changes.update(holding.path for holding in snapshot.changed)
            if index in chosen:
                self._keep(snapshot, holdings)

    def _keep(self, snapshot: Snapshot, holdings: dict[int, Holding]) -> None:
        before = self.holdings[-1] if self.holdings else {}
        walked = Counter(self.walked[-1]) if self.walked else Counter()
        for these, those, count in (
            (holdings, before, walked.update),
            (before, holdings, walked.subtract),
        ):
            different = (h for path, h in these.items() if those.get(path) is not h)
            count(bytes_by_device(h for h in different if h.path not in self.library))
        self.steps.append(snapshot.step)
        self.holdings.append(dict(holdings))
        self.hosts.append(snapshot.host)
        self.walked.append(walked)
        self.cut_short |= snapshot.cut_short

    def indices(self, path: int) -> range:
        """The snapshots that looked for a path."""
        first = 0
        if path in self.library:
            root = self.run.lineage(path)[0].id
            first = next((n for n, held in enumerate(self.holdings) if root in held), 0)
        return range(first, len(self.steps))

    def subtree(self, path: int) -> list[int]:
        found = [path]
        for each in found:
            found += self.children.get(each, ())
        return found

    def at(self, index: int, paths: Iterable[int]) -> list[Holding]:
        holdings = self.holdings[index]
        return [holdings[path] for path in paths if path in holdings]
