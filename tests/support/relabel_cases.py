"""Scrape configs with relabeling rules: a table, and seeded random ones. They contain no expected results."""

import random

GPU_TEXT = r"""# TYPE power gauge
power{gpu="0",UUID="GPU-aB0",Hostname="n1.example.org",model="A100 80GB"} 1
power{gpu="1",UUID="GPU-aB1",Hostname="n1.example.org",model="Straße İΣ ᾳ"} 2
# TYPE energy_total counter
energy_total{gpu="0",job="scraped",exported_job="twice",rack="9"} 3
energy_total{gpu="1",instance="n7:9400",rack=""} 4
go_threads 5
note{text="a\nb\\c\"d;$1"} 6
"""
HISTOGRAM_TEXT = """# TYPE latency histogram
latency_bucket{le="0.50"} 1
latency_bucket{le="1"} 2
latency_bucket{le="2500000"} 3
latency_bucket{le="+Inf"} 4
latency_count 4
latency_sum 5
"""
UTF8_TEXT = r"""# HELP "gpu.power" Text.
# TYPE "gpu.power" gauge
{"gpu.power","gpu.id"="0",plain="é"} 1
{plain="}","gpu.power","温度"="高"} 2
{"a \"b\" \\ c"} 3
legacy{"quoted"="x"} 4
"""
TEXTS_BY_PATH = {"/histogram": HISTOGRAM_TEXT, "/utf8": UTF8_TEXT, "/openmetrics": UTF8_TEXT + "# EOF\n"}


def make_rule(action="replace", source="", target="", **options):
    if source:
        options["source_labels"] = source.split()
    if target:
        options["target_label"] = target
    return {"action": action, **options}


METRIC_RULES = {
    "none": [],
    "keep": [make_rule("keep", "__name__", regex="power|energy.*")],
    "keep_nothing": [make_rule("keep", "__name__", regex="pow")],
    "drop": [make_rule("Drop", "__name__ gpu", regex="power@1|go_.*", separator="@")],
    "drop_missing_label": [make_rule("drop", "gpu", regex="")],
    "null_values": [
        make_rule("drop", "gpu", regex=None),
        make_rule(source="gpu rack", target="joined", separator=None),
        make_rule(target="UUID", replacement=None),
    ],
    "keepequal": [make_rule(target="x", replacement="1"), make_rule("keepequal", "gpu", "x")],
    "dropequal": [make_rule("dropequal", "gpu", "missing")],
    "hashmod": [make_rule("hashmod", "UUID __name__", "shard", modulus=1_000_003)],
    "lowercase": [make_rule("lowercase", "model UUID", "lower")],
    "uppercase": [make_rule("uppercase", "model UUID", "upper"), make_rule("uppercase", "missing", "gpu")],
    "labelmap": [make_rule("labelmap", regex="(Host|UU)(.*)", replacement="${2}_$1")],
    "labelmap_collision": [make_rule("labelmap", regex="gpu|UUID|model", replacement="last")],
    "labelmap_collision_after_replace": [
        make_rule(source="gpu", target="UUID"),
        make_rule("labelmap", regex="rack|UUID|model", replacement="last"),
    ],
    "labelmap_empty_name": [make_rule("labelmap", regex="gpu")],
    "labeldrop": [make_rule("labeldrop", regex="(?i)uuid|exported_.*")],
    "labeldrop_duplicates": [make_rule("labeldrop", regex="gpu|UUID|model")],
    "labeldrop_name": [make_rule("labeldrop", regex="__.*")],
    "labelkeep": [make_rule("labelkeep", regex="__name__|gpu")],
    "short_host": [make_rule(source="Hostname", target="Hostname", regex=r"([^.]+)\..*")],
    "rename": [make_rule(source="__name__", target="__name__", regex="(power)", replacement="gpu_${1}_w")],
    "rename_duplicates": [
        make_rule(target="__name__", replacement="all"),
        make_rule("labeldrop", regex=".?[a-z]{3}"),
    ],
    "job_and_instance": [
        make_rule(source="Hostname", target="instance"),
        make_rule(source="gpu", target="job"),
    ],
    "templates": [
        make_rule(source="UUID", target=f"t{index}", regex=r"(?P<kind>\w+)-(?<id>.*)(x)?", replacement=text)
        for index, text in enumerate(
            ["$1x", "${1}x", "$kind.$id", "$$1", "$", "a${", "${1", "${}", "$0", "$01", "<$3$9>", "$é", r"\1"]
        )
    ],
    "template_in_target_label": [make_rule(source="gpu", target="gpu_${1}", regex="(.+)", replacement="yes")],
    "empty_target_label": [make_rule(source="gpu", target="$2", replacement="yes")],
    "newline": [
        make_rule(source="text", target="copy", regex="a.(.*)"),
        make_rule("drop", "text", regex="a$.*"),
    ],
    "re2_syntax": [
        make_rule(source="model", target="word", regex=r"(\pL+)[[:space:]]\p{Lu}\p{Greek}.*\z"),
        make_rule(source="Hostname", target="part", regex=r"(?U)(.*)\Q.\E.*"),
        make_rule(source="model", target="ascii", regex=r"(\w+).*"),
    ],
    "temporary_label": [make_rule(source="gpu __address__", target="__tmp")],
}
TARGET_RULES = {
    "keep": [make_rule("keep", "__meta_zone", regex="east-.")],
    "drop": [make_rule("drop", "__meta_zone", regex="east-.")],
    "instance_without_port": [make_rule(source="__address__", target="instance", regex=r"(.*):\d+")],
    "job": [make_rule(source="job rack", target="job", separator="/")],
    "no_job": [make_rule("labeldrop", regex="job")],
    "labelmap": [make_rule("labelmap", regex="__meta_(.+)")],
    "defaults": [
        make_rule("labelmap", regex="__(scheme|metrics_path|scrape_interval|scrape_timeout|address)__")
    ],
    "path": [make_rule(target="__metrics_path__", replacement="/a b/100%")],
    "path_without_slash": [make_rule(target="__metrics_path__", replacement="other")],
    "no_path": [make_rule("labeldrop", regex="__metrics_path__")],
    "parameters": [
        make_rule(source="__param_module", target="module"),
        make_rule(source="__meta_zone", target="__param_module"),
        make_rule(target="__param_a", replacement="x&y z"),
    ],
    "parameter_removed": [make_rule("labeldrop", regex="__param_.*")],
    "timeout": [make_rule(target="__scrape_timeout__", replacement="2s500ms")],
    "timeout_above_interval": [make_rule(target="__scrape_timeout__", replacement="1m")],
    "invalid_interval": [make_rule(target="__scrape_interval__", replacement="often")],
    "zero_timeout": [make_rule(target="__scrape_timeout__", replacement="0s")],
    "no_address": [make_rule("labeldrop", regex="__address__")],
    "url_as_address": [make_rule(source="__address__", target="__address__", replacement="$1/metrics")],
    "utf8_label": [make_rule(source="__meta_zone", target="zone.name")],
}

_REGEXES = [
    "(.*)",
    "(.+)",
    "",
    r"(\w*)(\W.*)?",
    "(?P<head>.)(.*)",
    "(.*?)([01]?)",
    "(?i).*(A|O).*",
    "(.*);(.*)",
]
_TEMPLATES = ["$1", "$2", "${1}_$2", "$head-$0", "$1x", "constant", "", "$$"]
_SERIES_LABELS = ["__name__", "gpu", "UUID", "model", "job", "instance", "rack", "text", "x", "y"]
_TARGET_LABELS = ["job", "instance", "rack", "__meta_zone", "__param_module", "__tmp", "x", "y"]


def _make_random_rule(generator, label_names):
    """No rule sets a label that selects the host of a scrape."""
    source = " ".join(generator.sample(label_names, generator.randint(0, 2)))
    target = generator.choice(label_names)
    regex = generator.choice(_REGEXES)
    name_regex = "|".join(generator.sample(label_names, 3))
    # Prometheus iterates over a target's labels in random order, so these must map to distinct names.
    name_template = generator.choice(["m_$0", "x"]) if "__name__" in label_names else "m_$0"
    replace_rule = make_rule(
        "replace",
        source,
        generator.choice([target, target, "m_${1}"]),
        regex=regex,
        replacement=generator.choice(_TEMPLATES),
    )
    return generator.choice(
        [
            *[replace_rule] * 5,
            make_rule(generator.choice(["keep", "drop"]), source, regex=regex),
            make_rule(generator.choice(["keepequal", "dropequal", "dropequal"]), source, target),
            make_rule(generator.choice(["lowercase", "uppercase"]), source, target),
            make_rule("hashmod", source, target, modulus=generator.randint(1, 9)),
            make_rule("labelmap", regex=name_regex, replacement=name_template),
            make_rule("labeldrop", regex=name_regex),
            make_rule("labelkeep", regex=f"__.*__|{name_regex}"),
        ]
    )


def make_random_options(seed):
    generator = random.Random(seed)
    return {
        "honor_labels": generator.random() < 0.3,
        "relabel_configs": [
            _make_random_rule(generator, _TARGET_LABELS) for _ in range(generator.randint(0, 3))
        ],
        "metric_relabel_configs": [
            _make_random_rule(generator, _SERIES_LABELS) for _ in range(generator.randint(1, 5))
        ],
    }
