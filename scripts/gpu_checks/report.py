"""The report: report.md, which is rewritten after every check from the results that results.json keeps."""

import json
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from scripts.gpu_checks.parts import PARTS

PASSED = ("ok", "skipped")


@dataclass
class Result:
    status: str
    seconds: float = 0.0
    machine: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    text: str = ""  # a profile, the reason for a skip, or the end of a failed check's output


class Report:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file, self._store = folder, folder / "report.md", folder / "results.json"
        stored = json.loads(self._store.read_text()) if self._store.is_file() else {}
        self._results = {key: Result(**result) for key, result in stored.items()}
        self._lock = threading.Lock()

    def has_passed(self, part: str, check: str) -> bool:
        return self._result(part, check).status == "ok"

    def add(self, part: str, check: str, result: Result) -> None:
        with self._lock:
            self._results[f"{part}:{check}"] = result
            self._store.write_text(json.dumps({key: asdict(each) for key, each in self._results.items()}, indent=1))
            self.file.write_text("\n".join(self._lines()) + "\n")

    def _result(self, part: str, check: str) -> Result:
        return self._results.get(f"{part}:{check}", Result("not run"))

    def _lines(self) -> Iterator[str]:
        yield from ("# `scripts/gpu`", "")
        yield from (f"- {machine}" for machine in sorted({each.machine for each in self._results.values()} - {""}))
        for name, part in PARTS.items():
            results = {check.name: self._result(name, check.name) for check in part.checks}
            columns = list(dict.fromkeys(figure for result in results.values() for figure in result.figures))
            yield from ("", f"## {name}: {part.summary}", "", _row("Check", "Status", "Seconds", *columns))
            yield _row(*["---"] * (3 + len(columns)))
            for check, result in results.items():
                figures = (_number(result.figures[key]) if key in result.figures else "" for key in columns)
                yield _row(check, result.status, f"{result.seconds:.0f}", *figures)
            rates = [result.figures.get("Tokens/s") for result in results.values()]
            if len(rates) == 2 and rates[0] and rates[1]:
                yield from ("", f"Ours is {rates[0] / rates[1]:.2f} times as fast.")
            for check, result in results.items():
                if result.text:
                    yield from ("", f"{check}:", "", "```text", result.text, "```")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
