import csv
import re
import shutil
import sys
from html.parser import HTMLParser

import pytest
from helpers import ROOT, rendered, simulate
from markdown_it import MarkdownIt

from stepbench import UsageError, load
from stepbench.cli.main import main
from stepbench.commands.views import report_of
from stepbench.report.document import Table
from stepbench.report.figures import scales
from stepbench.results.row import Check, Difference
from stepbench.results.watch import Straggler

SAVED = {
    path.stem.removeprefix("format-1-"): path for path in sorted(ROOT.glob("tests/results/format-1-*.json"))
}
EAGER, SDPA, WRONG = ({"attention": name} for name in ("eager", "sdpa", "wrong"))
HOSTILE = [
    "</title></svg></script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "a|b **c** [d](http://e.test) `f` &amp; _g_ ~~h~~ @octocat #1 {{ 7*7 }}",
    "=1+1",
]


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.parts = [], set(), []
        self.feed(source)
        self.text = squeezed("".join(self.parts))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        self.parts.append(" " * (tag == "br"))

    def handle_data(self, data):
        self.parts.append(data)


def squeezed(text):
    return " ".join(text.split())


def from_markdown(text):
    return Parsed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


@pytest.fixture
def write(tmp_path):
    def written(suffix, *all_results):
        files = [tmp_path / f"{place}.json" for place in range(len(all_results))]
        for results, file in zip(all_results, files, strict=True):
            results.save(file)
        assert main(["report", *map(str, files), "--out", str(tmp_path / f"out.{suffix}")]) == 0
        return (tmp_path / f"out.{suffix}").read_text(encoding="utf-8")

    return written


def lines_of(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


def figures(results):
    return {one.title: one for one in report_of(results).document.figures()}


def with_a_mismatch():
    shapes = ({"batch": 1}, {"batch": 2})
    cases = [(EAGER, 1200, 2 * 10**9), (SDPA, 90, 9 * 10**8), (WRONG, 5, 10**6)]
    results = simulate([(shape | axes, *rest) for shape in shapes for axes, *rest in cases])
    for baseline, row in zip(results.rows[::3], results.rows[2::3], strict=True):
        difference = Difference(reference=baseline.id, error=1, tolerance=0.1)
        row.check = Check(verdict="mismatch", reason="planted.", loss=difference)
    return results


def hostile(texts=HOSTILE):
    cases = [
        ({"batch": batch, "set": {"k": text}}, 10 + place, 99)
        for batch in (1, 2)
        for place, text in enumerate(texts)
    ]
    results = simulate([*cases, ({"batch": 1, "set": {"k": 0}}, "error", 0)], model=texts[0])
    results.rows[-1].reason = results.rows[-1].log = " ".join(texts)
    results.rows[0].warnings, results.command_line = list(texts), ["stepbench", *texts]
    results.environment = {"device_name": texts[1], texts[0]: texts[2]}
    return results


def watched_ranks():
    results = load(SAVED["watch"])
    results.rows = [results.rows[0].model_copy(update={"id": f"r{rank}"}, deep=True) for rank in range(2)]
    for rank, row in enumerate(results.rows):
        row.observed |= {"rank": rank, "host": "node"}
        row.variant["world_size"] = 2
    results.rows[1].watch.straggler = Straggler(late_ms=3, phase="data")
    return results


@pytest.mark.parametrize("name", [*SAVED, "ranks"])
def test_every_form_says_what_the_terminal_says(name, write):
    results = watched_ranks() if name == "ranks" else load(SAVED[name])
    document, terminal = report_of(results).document, "".join(rendered(results).split())
    tables = [block for block in document.blocks if isinstance(block, Table)]
    cells = [
        one.cell(item)
        for table in tables
        for one in table.columns
        for part in table.briefly()
        for item in part
    ]
    assert cells and document.opening and "".join(document.conclusion.split()) in terminal
    for form in (
        Parsed(write("html", results)),
        from_markdown(write("md", results)),
        Parsed(results._repr_html_()),
    ):
        assert all(squeezed(text) in form.text for text in (document.opening, *cells))
    assert figures(results)
    assert [line["id"] for line in lines_of(write("csv", results))] == [row.id for row in results.rows]


def test_the_csv_and_pandas_have_full_precision_and_no_zero_for_what_is_missing(write):
    results = simulate([(EAGER, 10, 100), (SDPA, 3, 60), (WRONG, "oom", 0)])
    first, second, failed = lines_of(write("csv", results))
    row = results.rows[1]
    assert (float(second["step_ms"]), float(second["speedup_low"])) == (
        row.step_ms.median,
        row.versus_baseline.low,
    )
    assert (second["peak_bytes"], second["memory_saved_fraction"], second["verdict"]) == (
        "60",
        "0.4",
        "faster",
    )
    assert (first["speedup"], first["verdict"]) == ("", "baseline")
    assert (failed["status"], failed["reason"], failed["step_ms"], failed["peak_bytes"]) == (
        "oom",
        "planted",
        "",
        "",
    )
    frame = results.to_pandas()
    assert [*frame.columns, "command", "file"] == list(first)
    assert frame["step_ms"][1] == row.step_ms.median and frame["step_ms"].isna().tolist() == [
        False,
        False,
        True,
    ]


def test_to_pandas_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="pip install pandas"):
        load(SAVED["run"]).to_pandas()


def test_users_text_stays_text(write):
    results, tame = hostile(), hostile(["w", "x", "y", "z"])
    forms = [
        (Parsed(write("html", one)), from_markdown(write("md", one)), Parsed(one._repr_html_()))
        for one in (results, tame)
    ]
    for form, usual in zip(*forms, strict=True):
        assert set(form.tags) <= {*usual.tags, "code"} and form.attributes == usual.attributes
        assert form.tags.count("script") == usual.tags.count("script")
        assert all(text in form.text for text in HOSTILE)
    assert "`@octocat`" in write("md", results)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\n=1", "\t=1", "\r=1"])
def test_no_cell_of_the_csv_is_a_formula(text, write):
    results = simulate([({"set": {"k": text, "n": -1}}, "error", 0)], model=text)
    results.rows[0].reason = text
    (line,) = lines_of(write("csv", results))
    assert all(line[key][0] in "'\\" for key in ("model", "reason", "set.k")) and line["set.n"] == "-1"


def test_a_mismatching_row_is_a_winner_in_no_form(write):
    results = with_a_mismatch()
    assert results.rows[2].versus_baseline.verdict == "faster"
    assert [line["verdict"] for line in lines_of(write("csv", results))] == [
        "baseline",
        "faster",
        "mismatch",
    ] * 2
    markdown = write("md", results)
    assert markdown.count("| faster |") == markdown.count("~~ | mismatch |") == 2
    drawn = figures(results)
    assert [(bar.verdict, bar.failed) for bar in drawn["Time by phase"].bars[0].bars][2] == ("mismatch", True)
    assert [point.failed for point in drawn["Time against memory"].plots[0].points] == [False, False, True]
    assert [len(line.corners) for line in drawn["Over batch"].plots[0].lines] == [2, 2, 0]


def test_an_estimate_never_looks_measured(write):
    results = load(SAVED["estimate"])
    assert all(one.estimated for one in figures(results).values())
    assert all("These numbers are estimates" in write(form, results) for form in ("html", "md"))
    assert {(line["source"], line["step_ms"]) for line in lines_of(write("csv", results))} == {
        ("estimated", "")
    }


def test_steps_of_different_sizes_are_plotted_by_the_sample():
    results = simulate([({"accumulate": 1}, 10, 100), ({"accumulate": 4}, 20, 100)], noise=0)
    results.rows[0].samples_per_step, results.rows[1].samples_per_step = 2, 8
    (plot,) = figures(results)["Time against memory"].plots
    assert plot.y_title == "ms per sample" and [point.y for point in plot.points] == pytest.approx([5, 2.5])


def test_the_timeline_keeps_its_peak_when_it_is_thinned():
    results = load(SAVED["graph"])
    graph = results.rows[0].graph
    graph.timeline += [1] * 5000
    plot = figures(results)["Predicted memory through the step"].plots[0]
    assert max(level for _, level in plot.lines[0].corners) == graph.peak_bytes
    assert len(plot.lines[0].corners) < 1300


def test_what_a_figure_leaves_out_is_said():
    results = simulate([({"batch": batch}, 10, 100) for batch in range(1, 101)], rounds=1)
    assert "first 96 of 100 rows" in figures(results)["Time by phase"].caption


@pytest.mark.parametrize("values", [[0.003, 0.004], [7, 7], [1, 9e10], [0, 0]])
def test_scales_hold_their_values_and_ticks(values):
    for scale in (scales.from_zero(values, scales.number), scales.around(values, scales.number)):
        assert scale.low <= min(values) <= max(values) < scale.high
        assert len({text for _, text in scale.ticks}) == len(scale.ticks) > 1


def test_several_files_and_an_unfinished_one(write):
    run, estimate, empty = load(SAVED["run"]), load(SAVED["estimate"]), load(SAVED["profile"])
    run.unfinished, run.command_line, empty.rows = [run.rows[0].id], ["stepbench", "run", "a b"], []
    for form in (
        Parsed(write("html", run, estimate, empty)),
        from_markdown(write("md", run, estimate, empty)),
    ):
        for text in ("1 row unfinished", "stepbench run 'a b'", "1.json", "have no rows"):
            assert text in form.text
    lines = lines_of(write("csv", run, estimate, empty))
    assert [line["file"] for line in lines] == ["0.json"] * len(run.rows) + ["1.json"] * len(estimate.rows)


@pytest.mark.slow
def test_the_page_in_a_browser(write, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    write("html", with_a_mismatch(), hostile(), watched_ranks(), *map(load, SAVED.values()))
    address, events = (tmp_path / "out.html").as_uri(), []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 360, "height": 800}
        )
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda seen: events.append(getattr(seen, "url", seen)))
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        table = page.locator("table").first
        orders = []
        for _ in range(3):
            table.locator("th", has_text="peak").dispatch_event("click")
            orders.append("".join(table.locator("td.group + td").all_text_contents()))
        assert orders == ["251436", "142536", "123456"]  # 900 MB is below 2 GB, and a mismatch never leads

        for scheme, is_light in (("light", True), ("dark", False)):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert (int(re.findall(r"\d+", colour)[0]) > 128) == is_light
    assert events == [address]
