"""Results as data: a JSON file for each CPU and benchmark, which holds runs, which hold rows."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from mixprec._core.atomic_files import write_atomically

VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "bench/results"


@dataclass
class Speedup:
    """Above 1, ours is faster. A mean over shapes has `least` in place of quartiles."""

    ratio: float
    quartiles: list[float] | None = None
    pairs: int | None = None
    least: float | None = None


@dataclass
class Row:
    work: str
    shape: str = ""  # Tables can take the mean over the shapes of one work.
    ours: str = ""
    seconds: float | None = None  # Of one call of ours.
    against: dict[str, Speedup] = field(default_factory=dict)
    # Other figures, by their column's title, rounded as they are to be shown.
    values: dict[str, float | str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.work, self.shape, self.ours)))


@dataclass
class Run:
    cpu: str
    isa: str
    rows: list[Row]
    # A transcribed run leaves out what its source did not say.
    threads: int | None = None
    backend: str | None = None
    torch: str | None = None
    date: str | None = None
    command: str | None = None
    cpu_model: str | None = None
    transcribed_from: str | None = None
    note: str | None = None


def path_of(folder: Path, cpu: str, benchmark: str) -> Path:
    return folder / "-".join(re.findall(r"[a-z\d]+", cpu.lower())) / f"{benchmark}.json"


def load(path: Path) -> list[Run]:
    def row(fields: dict) -> Row:
        against = {peer: Speedup(**speedup) for peer, speedup in fields.get("against", {}).items()}
        return Row(**fields | {"against": against})

    try:
        data = json.loads(path.read_bytes())
        if data["version"] != VERSION:
            raise ValueError(f"its version is {data['version']!r}")
        return [Run(**run | {"rows": list(map(row, run["rows"]))}) for run in data["runs"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} does not hold results of version {VERSION}: {error!r}") from None


def save(path: Path, runs: list[Run]) -> None:
    """A row takes one line, so that a diff shows which figures moved."""

    def text(record: Row | Run) -> str:
        def given(pairs: list[tuple[str, object]]) -> dict:
            return {key: value for key, value in pairs if value not in (None, "", {}, [])}

        return json.dumps(asdict(record, dict_factory=given), allow_nan=False)

    blocks = []
    for run in runs:
        rows = ",\n".join(f"  {text(row)}" for row in run.rows)
        blocks.append(f' {text(replace(run, rows=[]))[:-1]}, "rows": [\n{rows}\n ]}}')
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, f'{{"version": {VERSION}, "runs": [\n' + ",\n".join(blocks) + "\n]}\n")


def record(path: Path, run: Run) -> None:
    """Add a run to a file. It replaces only the rows that it measured again."""
    labels = {row.label for row in run.rows}
    runs = load(path) if path.exists() else []
    for old in runs:
        if old.isa == run.isa and old.threads in (run.threads, None):
            old.rows = [row for row in old.rows if row.label not in labels]
    save(path, [*(old for old in runs if old.rows), run])
