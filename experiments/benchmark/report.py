"""A row's measurements, and their tables in Markdown."""

from typing import NamedTuple


class Result(NamedTuple):
    name: str
    size: str
    column: str
    first: float
    warm: float | None
    megabytes: float
    work: tuple[float, str] | None
    right: dict[str, float]
    """The time of each peer whose answer agrees with ours in every entry."""
    wrong: dict[str, float]

    @property
    def seconds(self) -> float:
        return self.warm or self.first

    @property
    def is_unconfirmed(self) -> bool:
        return bool(self.wrong) and not self.right

    @property
    def merit(self) -> float:
        """The worst draw has the least: the ratio to the best correct peer, or else the speed."""
        return 0 if self.is_unconfirmed else min(self.right.values(), default=1) / self.seconds


def duration(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:g} {unit}"


def ratio(value: float) -> str:
    return f"{value:,.0f}×" if value >= 10 else f"{value:.1f}×" if value >= 1 else f"{value:.2g}×"


def cells(result: Result, peaks: dict[str, float]) -> dict[str, str]:
    """What a result shows under each heading. An empty cell does not apply to it."""
    peer = min(result.right, key=result.right.get, default="")
    faster_but_wrong = [
        f"{name} ({ratio(seconds / result.seconds)})"
        for name, seconds in result.wrong.items()
        if not peer or seconds < result.right[peer]
    ]
    rate = ""
    if result.work:
        amount, unit = result.work
        reached = amount / result.seconds
        rate = f"{reached / 1e9:,.1f} G{unit}/s"
        if peaks:
            rate += f", {reached / peaks[unit]:.0%} of {peaks[unit] / 1e9:,.0f}"
    return {
        "Work": result.name,
        "Size": result.size,
        "jaxmdp": duration(result.warm) if result.warm else "",
        "First call": duration(result.first),
        "Peak memory": f"{result.megabytes:,.0f} MB",
        "Peer": peer,
        "Its time": peer and duration(result.right[peer]),
        "Ratio": "DIFFERS" if result.is_unconfirmed else peer and ratio(result.merit),
        "Faster but wrong": ", ".join(faster_but_wrong),
        "Rate": rate,
    }


def progress(result: Result) -> str:
    return " · ".join(filter(None, [*cells(result, {}).values(), result.column]))


def table(results: list[Result], peaks: dict[str, float]) -> str:
    lines = {}
    for result in results:
        shown = cells(result, peaks)
        if result.column:
            cell = f"{shown['jaxmdp']}, {shown['Ratio']}"
            shown = {"Work": result.name, "Size": result.size, result.column: cell}
        lines.setdefault(result.name, {}).update(shown)
    headings = dict.fromkeys(heading for line in lines.values() for heading in line)
    used = [heading for heading in headings if any(line.get(heading) for line in lines.values())]
    body = [[line.get(heading, "") for heading in used] for line in lines.values()]
    head, *rest = (f"| {' | '.join(line)} |" for line in [used, *body])
    return "\n".join([head, "|---" * len(used) + "|", *rest])
