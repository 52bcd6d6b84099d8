"""The terminal and the files of a report, read back by independent parsers."""

import csv
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families
from report_rows import SWEEP, everything, probe, race, result, wrong
from rich.console import Console

from pipeline.reporting import wording
from pipeline.reporting.export import write_all
from pipeline.reporting.render.terminal import show

CUBE = (4096, 4096, 4096)
HOSTILE = "=1+1 <img src=x> [red]a[/red] :cat: *b* `c` | [d](e) &amp; \x1b[2J\x00 $f$ ```"


def printed(rows, sweep=SWEEP, terminal=False):
    text = io.StringIO()
    show(rows, sweep, Console(file=text, width=80, force_terminal=terminal, color_system=None))
    return text.getvalue()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), []
        self.feed(html)
        self.text = " ".join("".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        self.words.append(" " if tag in ("td", "dd") else "")

    def handle_data(self, data):
        if self.tags[-1:] not in (["script"], ["style"]):
            self.words.append(data)


def page_of(folder, rows, sweep=SWEEP):
    write_all(folder, rows, sweep)
    return Page((folder / "report.html").read_text())


def csv_of(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_gives_every_figure_of_a_result():
    lines = [line.split() for line in printed(race(CUBE, 200, 160)).splitlines()]
    assert ["cublaslt", "200", "µs", "687", "503", "69%", "baseline", "ok"] in lines
    assert ["hopper", "160", "µs", "859", "629", "87%", "1.25×", "(1.24–1.26)", "ok"] in lines


def test_only_the_fields_that_differ_label_a_case():
    text = printed([result(dtype="bf16"), result(dtype="fp8")])
    assert text.count("4096x4096x4096") == 1
    assert re.findall(r"^(\w+) +hopper", text, re.MULTILINE) == ["bf16", "fp8"]


def test_padding_and_overridden_formats_tell_cases_apart():
    plain = result()
    wide = replace(plain, case="wide", formats=plain.formats | {"d": "fp32"})
    text = printed([plain, replace(plain, case="padded", lda=4104), wide])
    assert all(label in text for label in ("lda=4104", "d=fp32", "d=bf16"))


def test_eighty_columns_lose_nothing(tmp_path):
    text = printed(everything(tmp_path), terminal=True)
    too_wide = [line for line in text.splitlines() if len(line) > 80]
    assert [line.split()[0] for line in too_wide] == ["Reproduce:"]
    assert "…" not in text


def test_a_failure_says_how_many_where_and_how_to_see_it_again(tmp_path):
    row = wrong()
    page = page_of(tmp_path, [row])
    for text in printed([row]), page.text, (tmp_path / "report.md").read_text():
        assert "4,096 of 16,777,216 elements of D" in text
        assert "row 4095, column 7: expected -12.5, actual nan" in text
        assert "only the last row is wrong" in text
        assert row.reproduce in text
    assert page.tags.count("rect") == 2  # the output, and its last row of cells
    assert "columnrow01024204830724096" in page.text


def test_a_compiler_error_is_shown_once_and_as_written():
    error = f"k.c:3:5: error: expected ';' {'before ' * 20}[-Wall]\n\t  x = [bold]1\n\t  ^~~~  "
    rows = [
        result(shape=(m, 8, 8), time_us=None, status="build_failed", reason=error) for m in (8, 16)
    ]
    assert printed(rows, terminal=True).count(f"\n{error}\n") == 1


def test_caveats_stand_below_the_table():
    rows = [
        result("low", precision="sums in bf16", route="repacks B", deterministic=False),
        result("mx", dtype="mxfp8", speedup=1.5, baseline_dtype="bf16"),
        result("hip", time_us=None, simulated=True),
        result("odd", time_us=None, status="unsupported", reason="needs layout nt"),
    ]
    text = printed(rows, replace(SWEEP, notes=["2 lines were skipped"], unfinished=3))
    for words in (
        *("low: sums in bf16", "low: repacks B", "different bits", "1.50×*", "cublaslt in bf16"),
        *("hip: ran on a CPU", "odd: needs layout nt", "2 lines were skipped", "3 cases without"),
    ):
        assert words in text


def test_a_wide_probe_table_keeps_every_property():
    properties = {f"a long property {index}": f"value {index}" for index in range(6)}
    rows = [probe(properties=properties, differences=["case 3: 0x3c01, expected 0x3c00"])]
    text = printed(rows, terminal=True)
    assert all(f"{key}: {value}" in text for key, value in properties.items())
    assert "0x3c01" in text
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"^mma\S+ +value 0 .*value 5 .* ok$", printed(rows), re.MULTILINE)


def test_five_thousand_results_stay_short_on_the_terminal_and_whole_in_the_files(tmp_path):
    rows = [row for m in range(2480) for row in race((m + 1, 1001, 512), 30 + m, 31 + m)]
    rows += [wrong(shape=(m, 64, 64)) for m in range(1, 41)]
    text = printed(rows)
    assert len(text.splitlines()) < 200
    assert "5,000 results: 4,960 ok, 40 wrong" in text
    write_all(tmp_path, rows, SWEEP)
    assert len(csv_of(tmp_path)) == 5000
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("tests") == "5000"
    assert (tmp_path / "report.md").stat().st_size < 2**20


def test_the_answer_weighs_each_shape_by_its_calls(tmp_path):
    rows = race(CUBE, 200, 100, calls=2) + race((16, 4096, 4096), 10, 20, calls=60)
    text = page_of(tmp_path, rows).text
    assert "takes 800 µs in total, 1.25× the speed of cublaslt" in text
    assert "16x4096x4096 60 cublaslt 10.0 µs 53.7 baseline 600 µs 75%" in text
    assert "hopper 1.40 ms 0.71× 1.00× 2 of 2 1" in text


def test_a_backend_that_skips_the_hard_shape_does_not_win_the_total(tmp_path):
    rows = [result("cublaslt"), result("cublaslt", (64, 64, 64), 5), result("shy", (64, 64, 64), 9)]
    text = page_of(tmp_path, [*rows, wrong("shy")]).text
    assert "cublaslt is fastest on all 2 cases: 205 µs" in text
    assert "shy timed only 1 of the 2 cases" in text


def test_a_total_stands_only_beside_totals_of_the_same_cases():
    rows = [*race(CUBE, 200, 100), result("cublaslt", (64, 64, 64), 700, speedup=1.0)]
    lines = [" ".join(line.split()) for line in printed(rows).splitlines()]
    start = lines.index("only what hopper timed")
    assert lines[start + 1 : start + 3] == [
        "hopper 100 µs 2.00× 2.00× 1 of 2 1",
        "cublaslt 200 µs 1.00× 1.00× 1 of 2 0",
    ]
    assert "cublaslt 900 µs 1.00× 1.00× 2 of 2 1" in lines[:start]


def test_losses_are_ranked_by_the_time_that_they_cost(tmp_path):
    rows = race((8, 8, 8), 10, 30) + race((16, 8, 8), 100, 110, calls=8) + race(CUBE, 200, 100)
    text = page_of(tmp_path, rows).text
    first = "hopper 16x8x8 110 µs cublaslt 1.10× 80.0 µs 80%"
    assert f"{first} hopper 8x8x8 30.0 µs cublaslt 3.00× 20.0 µs 20% cublaslt 4096" in text
    assert "baseline 10.0 µs 1.1% 3.00× over hopper" in text


@pytest.mark.parametrize(
    "rows",
    [
        race(CUBE, 200, 199),
        race(CUBE, 200, 180, speedup_low=0.9),
        [result("hopper", time_us=180, spread=0.3), result("cublaslt", spread=0.3)],
    ],
)
def test_a_tie_is_no_win(tmp_path, rows):
    text = page_of(tmp_path, rows).text
    assert "hopper and cublaslt tie" in text and "tie with cublaslt" in text
    assert "fastest" not in text and "the speed of" not in text


def test_stalled_cases_stay_out_of_the_headline_and_are_named_beside_it(tmp_path):
    stalled, rival = race(CUBE, 8200, 100)
    rows = [replace(stalled, cpu_wait=0.9), rival, *race((64, 64, 64), 172, 100)]
    text = page_of(tmp_path, rows).text
    assert "1.72× the speed of cublaslt on the 1 case timed steadily. In 1 of 2 cases" in text
    for each in text, printed(rows), (tmp_path / "report.md").read_text():
        assert "1.72× without them, and 42× with them" in each and "42×?" in each


def test_a_lower_precision_is_a_doubt_only_where_the_baseline_has_another():
    baseline, rival = race(CUBE, 200, 100, precision="sums in 14 bits")
    assert "leads on" not in printed([baseline, rival])
    assert "hopper leads on 1 case, where it" in printed([replace(baseline, precision=None), rival])


def test_merged_nights_that_disagree_say_so():
    assert "differ by up to 50%" in printed([result(time_us=t) for t in (200, 201, 300)])
    assert "differ by" not in printed([result(time_us=t, host=str(t)) for t in (200, 300)])


def test_lines_join_only_shapes_of_one_family_and_a_colour_is_a_backend(tmp_path):
    cubes, decode = (
        [(n, n, n) for n in (512, 1024, 4096)],
        [(m, 8192, 1024) for m in (1, 8, 64, 256)],
    )
    rows = [result(shape=shape, relative_error=0.01) for shape in [*cubes, *decode, (77, 900, 31)]]
    write_all(tmp_path, [*rows, result(dtype="fp8", relative_error=0.1)], SWEEP)
    html = (tmp_path / "report.html").read_text()
    lines = re.findall(r'points="([^"]*)" class="series"', html)
    assert sorted(len(line.split()) for line in lines) == [3, 4]
    assert len(set(re.findall(r'fill="(#\w+)"><title>', html))) == 1


def test_prometheus_gets_one_sample_for_each_result_and_no_speed_for_a_failure(tmp_path):
    twins = [result(time_us=200), result(time_us=250)]
    write_all(tmp_path, [*twins, wrong('a"b\\c\nd'), probe()], SWEEP)
    families = text_string_to_metric_families((tmp_path / "metrics.prom").read_text())
    samples = {family.name: family.samples for family in families}
    times = samples["gemm_result_time_seconds"]
    assert [each.value for each in times] == pytest.approx([200e-6, 250e-6])
    assert times[0].labels != times[1].labels
    failed = {each.labels["backend"]: each.value for each in samples["gemm_result_failed"]}
    assert failed == {"hopper": 0, 'a"b\\c d': 1}
    assert {each.labels["status"]: each.value for each in samples["gemm_results"]}["ok"] == 3


def test_swept_dtypes_get_a_total_each_and_a_mixed_workload_gets_one(tmp_path):
    bf16, fp8 = result(time_us=200), result(time_us=120, dtype="fp8")
    assert "320 µs" not in page_of(tmp_path, [bf16, fp8]).text
    other_layer = result(shape=(64, 64, 64), time_us=120, dtype="fp8")
    assert "320 µs in total" in page_of(tmp_path, [bf16, other_layer]).text


def test_the_page_has_every_part_in_order_and_fetches_nothing(tmp_path):
    page = page_of(tmp_path, everything(tmp_path))
    parts = (
        *("Failures", "The answer", "Where each backend loses", "fall off a cliff", "Roofline"),
        *("Speed against size", "Speed-ups"),
        *("Accuracy against speed", "TFLOP per joule", "Clock and power", "Probe f16_mma"),
        *("Timelines", "sm__throughput.avg.pct", "All results", "580.65"),
    )
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    assert "wait 40 1.00 µs 25% consumer mma 40 3.00 µs 75%" in page.text
    assert not {"link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes  # in MLflow's frame, not even an anchor works
    assert "of bound Its worst error" in page.text and "same bits Whether" in page.text


@pytest.mark.parametrize("trace", ["", "{}", "[1]", '[{"ph": "X"}]', "[]"])
def test_a_bad_timeline_costs_only_its_picture(tmp_path, trace):
    (tmp_path / "trace.json").write_text(trace)
    assert "Not drawn" in page_of(tmp_path, [result(artifacts={"timeline": "trace.json"})]).text


@pytest.mark.parametrize(
    ("shape", "time_us", "cause"),
    [
        ((4097, 4097, 4097), 1150, "pad lda=4097 to 4104"),
        ((4097, 4097, 4097), 210, None),
        ((4096, 4096, 4160), 1150, None),
        ((4352, 2048, 4096), 150, "272 tiles of 128x256 on 132 SMs leave 8 for wave 3"),
        ((4352, 2048, 4096), 108, None),
    ],
)
def test_a_cliff_needs_both_a_cause_and_a_measured_loss(shape, time_us, cause):
    rows = [result(variant="128x256"), result(shape=shape, time_us=time_us, variant="128x256")]
    text = printed(rows)
    assert cause in text if cause else "Cliffs" not in text


def test_a_fleet_report_names_the_slow_and_the_wrong_gpu_and_no_other(tmp_path):
    rows = []
    for m in 1024, 2048, 4096:
        shape = (m, 4096, 4096)
        for host, pace in {"a": 1, "b": 1.02, "c": 0.99, "d": 1.08}.items():
            rows.append(result(shape=shape, time_us=m / 20 * pace, host=host))
        rows.append(result(shape=shape, time_us=m / 8, host="e", device="NVIDIA A100"))
        rows.append(wrong("bad_everywhere", shape, host="a"))
        rows.append(wrong("bad_everywhere", shape, host="b"))
    rows += [probe(host="a"), probe(host="c", device_id="7", status="wrong")]
    for text in printed(rows), page_of(tmp_path, rows).text:
        named = set(re.findall(r"(\w:\d) \(NVIDIA [\w ]+\) is (\w+)", text))
        assert named == {("d:0", "slow"), ("c:7", "wrong")}


def test_a_failed_probe_names_its_device_where_there_are_several():
    text = printed([probe("mma", host=host, status="wrong") for host in "ab"])
    assert re.findall(r"^wrong: f16_mma (.*)", text, re.MULTILINE) == ["mma a:0", "mma b:0"]


def test_junit_counts_each_kind_of_outcome(tmp_path):
    write_all(tmp_path, everything(tmp_path), replace(SWEEP, unfinished=1))
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    counts = [root.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["26", "1", "2", "1"]
    assert len({(each.get("classname"), each.get("name")) for each in root.iter("testcase")}) == 26


def test_metrics_carry_other_tools_names_and_never_a_failed_speed(tmp_path):
    good = result(metric_names=["cublaslt-gemm/bf16_0_4096_4096_4096_flops"])
    write_all(tmp_path, [good, wrong(metric_names=["other"])], SWEEP)
    assert json.loads((tmp_path / "metrics.json").read_text()) == {
        good.metric_names[0]: good.tflops
    }
    write_all(tmp_path, [result()], SWEEP)
    assert not (tmp_path / "metrics.json").exists()


def rows_saying(text):
    said = {"name": text, "host": text, "environment": {text: text}}
    return [
        result(text, route=text, variant=text, speedup=2.0, counters={text: 1}, alpha=-1.0, **said),
        wrong(reason=text, reproduce=text),
        probe(text, probe=text, properties={text: text}, differences=[text]),
    ]


def test_users_text_stays_text(tmp_path):
    rows, sweep = rows_saying(HOSTILE), replace(SWEEP, command=HOSTILE, notes=[HOSTILE])
    shown = HOSTILE.replace("\x1b", r"\x1b").replace("\x00", r"\x00")
    page = page_of(tmp_path, rows, sweep)
    markdown = MarkdownIt().enable("table").render((tmp_path / "report.md").read_text())
    for each in page, Page(markdown):
        assert shown in each.text
        assert not {"img", "em"} & set(each.tags)
    assert "a" not in Page(markdown).tags
    assert shown in printed(rows, sweep)
    assert "\x1b" not in printed(rows, sweep)
    first = csv_of(tmp_path)[0]
    assert (first["name"], first["alpha"]) == (f"'{shown}", "-1.0")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(text=st.text(min_size=1), time_us=st.floats(1e-3, 1e9), m=st.integers(1, 2**40))
def test_any_text_and_any_scale_give_well_formed_files(tmp_path_factory, text, time_us, m):
    folder = tmp_path_factory.mktemp("report")
    rows = rows_saying(text) + race((m, 3, 5), time_us, time_us / 3, max_error=float("inf"))
    write_all(folder, rows, SWEEP)
    assert len(list(ElementTree.parse(folder / "junit.xml").iter("testcase"))) == 5
    assert len(csv_of(folder)) == 5
    for picture in re.findall(r"<svg.*?</svg>", (folder / "report.html").read_text()):
        assert ElementTree.fromstring(picture).tag == "svg"
    assert "5 results" in printed(rows)


def test_no_results_is_still_a_report(tmp_path):
    assert "No results" in page_of(tmp_path, []).text
    assert "No results" in printed([])


@settings(derandomize=True)
@given(st.floats(1e-3, 1e8))
def test_figures_keep_three_digits(value):
    assert float(wording.figure(value)) == pytest.approx(value, rel=0.0051)


def test_swept_options_and_variants_name_the_backend_and_repeats_count_once(tmp_path):
    rows = [
        result(
            "native", time_us=100 / threads + repeat, options={"threads": threads}, repeat=repeat
        )
        for threads in (1, 2)
        for repeat in (1, 2, 3)
    ]
    rows += [result(variant=variant, repeat=1) for variant in ("small", "large")]
    text = page_of(tmp_path, rows).text
    assert "native threads=2 is fastest: 52.0 µs" in text
    assert all(name in printed(rows) for name in ("hopper small", "hopper large", "repeat=3"))


@pytest.mark.parametrize(
    ("row", "is_cliff"),
    [
        (result(shape=(4097, 4097, 4097), time_us=1150), True),
        (result(shape=(4097, 4097, 4097), time_us=11000, speedup=0.1), False),
        (result(shape=(17, 17, 17), time_us=25), False),
        (result(shape=(768, 1536, 8192), time_us=90, variant="64x128"), False),
    ],
)
def test_without_a_neighbour_a_cliff_must_be_the_shapes_doing(row, is_cliff):
    assert ("Cliffs" in printed([row])) is is_cliff
