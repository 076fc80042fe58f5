import io

import pytest

from tilewise._tools.bench import plots, records, suites
from tilewise._tools.bench.contenders import CONTENDERS
from tilewise._tools.bench.records import Outcome, Record, Run


def made_up_run(suite):
    found = []
    for case in suites.suite(suite, on_gpu=True):
        outcomes = {name: Outcome(CONTENDERS[name].peer, ms=[2.0], peak_bytes=1 << 20) for name in case.rivals}
        found.append(Record(suite, case.workload, {"tilewise": Outcome(ms=[1.0], peak_bytes=1 << 20), **outcomes}))
    return Run({"device": "a made-up card"}, found, read_gbps=3000)


@pytest.mark.parametrize("suite", suites.SUITES)
def test_every_suite_has_a_figure_even_when_cut_short(suite):
    run = made_up_run(suite)
    for kept in (run.records, run.records[:1]):
        (legend,) = plots.draw(suite, Run(run.environment, kept)).legends
        assert any(text.get_text().startswith("tilewise") for text in legend.get_texts())


def test_the_headline_bars_are_the_bf16_rates():
    run = made_up_run("headline")
    (axes,) = plots.draw("headline", run).axes
    assert [bar.get_height() for bar in axes.patches[:3]] == [r.workload.flops / 1e9 for r in run.records[:3]]


def test_the_headline_has_its_sustained_rates_in_a_second_panel():
    run = made_up_run("headline")
    for record in run.records:
        record.outcomes["tilewise"].sustained_ms = [2.0]
    bursts, sustained = plots.draw("headline", run).axes
    assert sustained.get_title() == "sustained"
    assert sustained.patches[0].get_height() == bursts.patches[0].get_height() / 2


def test_out_of_memory_is_a_marked_point():
    run = made_up_run("lengths")
    run.records[-1].outcomes["textbook"] = Outcome(True, records.OUT_OF_MEMORY)
    figure = plots.draw("lengths", run)
    figure.savefig(io.BytesIO())
    marks = [line.get_xdata()[0] for axes in figure.axes for line in axes.lines if line.get_label() == "out of memory"]
    assert marks == [16384, 16384]
