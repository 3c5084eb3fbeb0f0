"""Results as data, and the tables and the chart that are made from them."""

from collections import Counter

import pytest

from bench import chart, docs, results, tables
from bench.__main__ import main, summaries
from bench.results import Row, Run, Speedup


def row(shape="", fp32=None, bf16=None):
    ratios = {"stock-fp32": fp32, "stock-bf16": bf16}
    return Row("Linear", shape, "bf16", against={k: Speedup(v) for k, v in ratios.items() if v})


def cell(rows, title):
    header, _, line = (line[2:-2].split(" | ") for line in tables.markdown(rows).splitlines())
    return line[header.index(title)]


def test_the_docs_and_the_chart_show_the_data():
    stale = [
        path.name for path, text in docs.generated().items() if path.read_text("utf-8") != text
    ]
    assert not stale, "run python -m bench docs"


def test_no_two_tables_show_the_same_row():
    shown = Counter(
        (tables.setting(runs[0]), row.label, *row.values)
        for text in docs.generated().values()
        for _, query, _ in docs.TABLE.findall(text)
        for runs, rows in [docs.select(**docs._query(query))]
        for row in rows
    )
    assert shown and [row for row, count in shown.items() if count > 1] == []


def test_an_edited_figure_is_put_back():
    page = (results.ROOT / "docs/results.md").read_text("utf-8")
    edited = page.replace("x** |", "9x** |", 1)
    assert edited != page == docs.with_tables(edited)


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("cpu=zen-5 of=linear threads=2 -->", "needs a line of its own, and an <!-- end"),
        ("cpu=zen-5 of=gemv,overhead -->\n<!-- end -->", "give threads=N"),
        ("cpu=zen-5 of=linear only=abacus -->\n<!-- end -->", "no row of linear matches"),
        ("cpu=abacus of=linear -->\n<!-- end -->", "abacus"),
        ("cpu=zen-5 of=linear colour=red -->\n<!-- end -->", "colour"),
    ],
)
def test_a_bad_marker_is_an_error(marker, message):
    with pytest.raises(ValueError, match=message):
        docs.with_tables(f"<!-- table {marker}\n")


def test_every_published_run_says_where_it_came_from():
    runs = [(path, run) for path in results.PUBLISHED.glob("*/*") for run in results.load(path)]
    assert runs
    for path, run in runs:
        assert path == results.path_of(results.PUBLISHED, run.cpu, path.stem)
        measured = run.threads, run.backend, run.torch, run.date, run.command, run.cpu_model
        assert run.transcribed_from or (all(measured) and path.stem in summaries())


@pytest.mark.parametrize(
    ("fp32", "bf16", "best"),
    [
        (3, 0.9, "**0.90x**"),
        (1.2, 30, "**1.20x**"),
        (3, None, "not measured"),
        (None, 1, "not measured"),
    ],
)
def test_best_stock_is_the_faster_of_two_that_were_timed(fp32, bf16, best):
    assert cell([row("", fp32, bf16)], "Against best stock") == best


def test_a_mean_takes_best_stock_shape_by_shape():
    means = tables.means([row("a", 1, 4), row("b", 9, 4)])
    assert cell(means, "Against stock fp32") == "3.00x, least 1.00x"
    assert cell(means, "Against best stock") == "**2.00x**, least 1.00x"


def test_a_mean_has_no_best_stock_unless_every_shape_has():
    assert cell(tables.means([row("a", 1, 4), row("b", 9)]), "Against best stock") == "not measured"


def test_the_chart_marks_a_loss_and_names_the_fastest_alternative():
    win, loss = row("", 3, 1.1), row("", 3, 1.1)
    win.against["int8"] = Speedup(0.5)  # One of ours.
    loss.against["onnxruntime"] = Speedup(0.9)
    win, loss = (chart.svg({"CPU": [x]}) for x in (win, loss))
    assert chart.RED not in win and ">1.10x stock bf16<" in win
    assert chart.RED in loss and ">0.90x onnxruntime<" in loss


def test_the_chart_claims_no_gain_over_a_best_stock_that_was_not_timed():
    with pytest.raises(ValueError, match="needs stock fp32 and bf16"):
        chart.svg({"CPU": [row("", 3)]})


def test_a_run_replaces_only_the_rows_that_it_measured_again(tmp_path):
    path = tmp_path / "linear.json"
    for isa, threads, rows in [
        ("native", 2, [row("a", 1), row("b", 2)]),
        ("native", 1, [row("a", 3)]),
        ("avx2", 2, [row("a", 4)]),
        ("native", 2, [row("a", 5)]),
        ("avx2", 2, [row("a", 6)]),
    ]:
        results.record(path, Run("CPU", isa, rows, threads))
    assert results.load(path) == [
        Run("CPU", "native", [row("b", 2)], 2),
        Run("CPU", "native", [row("a", 3)], 1),
        Run("CPU", "native", [row("a", 5)], 2),
        Run("CPU", "avx2", [row("a", 6)], 2),
    ]


def test_a_value_of_zero_is_kept(tmp_path):
    run = Run("CPU", "native", [Row("Toy", values={"Peak, MB": 0, "Added, µs": 0.0})])
    results.save(tmp_path / "toy.json", [run])
    assert results.load(tmp_path / "toy.json") == [run]


@pytest.mark.parametrize("text", ['{"version": 2, "runs": []}', '{"version": 1, "ru', "[]"])
def test_a_file_that_cannot_be_read_stops_the_run_and_is_kept(tmp_path, text):
    path = tmp_path / "toy/linear.json"
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(SystemExit, match=r"linear\.json does not hold results of version 1"):
        main(["linear", "--cpu=toy", f"--results={tmp_path}"])
    assert path.read_text() == text


@pytest.mark.parametrize(
    "arguments",
    [
        "abacus",
        "linear --budget nan",
        "linear --threads 0",
        "linear --shapes 3x4",
        "linear --only (",
        "linear --ours int8",
        f"linear --results {results.PUBLISHED} --tiny",
    ],
)
def test_a_bad_argument_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert arguments.split()[-1] in capsys.readouterr().err.splitlines()[-1]


def test_the_entry_lists_the_benchmarks(capsys):
    main([])
    assert "  gemv        1 to 16 rows" in capsys.readouterr().out
