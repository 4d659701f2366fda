import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import pyfmrt
from pyfmrt.integrations.prometheus import Collector
from support.helpers import run
from support.runtimes import new_model, teach


def scraped(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {sample.name: (family.type, sample.value, sample.labels) for family in families for sample in family.samples}


def test_a_scrape_gives_the_stats_of_that_moment(tmp_path):
    registry, labels = CollectorRegistry(), {"model": 'a "quoted"\nname'}
    with pyfmrt.Runtime(tmp_path / "state", new_model()) as runtime:
        registry.register(Collector(runtime, labels=labels))
        registry.register(Collector(pyfmrt.Replica(tmp_path / "feed"), prefix="worker"))
        assert "pyfmrt_auc" not in scraped(registry)
        teach(runtime, 0, 200).click("a")
        runtime.publish(tmp_path / "feed")
        samples = scraped(registry)
    assert samples["pyfmrt_auc"] == ("gauge", runtime.stats()["auc"], labels)
    assert samples["pyfmrt_clicks_total"] == ("counter", 1, labels)
    assert samples["worker_lag_versions"] == ("gauge", 1, {})


def test_the_phase_of_a_switch_is_a_number(tmp_path):
    registry = CollectorRegistry()
    with pyfmrt.Runtime(tmp_path, new_model()) as runtime:
        registry.register(Collector(runtime))
        phases = []
        for call in (lambda: runtime.begin_switch(["site"], ["domain"]), runtime.cut_over, runtime.finish_switch):
            call()
            phases.append(scraped(registry)["pyfmrt_switch_phase"][1])
    assert phases == [1, 2, 0]


@pytest.mark.parametrize("options", [{"source": None}, {"prefix": "a b"}, {"labels": {"a-b": "c"}}, {"labels": ["a"]}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(pyfmrt.InputError):
        Collector(**{"source": new_model(), **options})


def test_without_the_extra_the_error_says_how_to_install_it():
    result = run("-c", "import sys; sys.modules['prometheus_client'] = None; import pyfmrt.integrations.prometheus")
    assert 'pip install ".[prometheus]"' in result.stderr
