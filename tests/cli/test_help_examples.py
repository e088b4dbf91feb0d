import itertools
import shlex

import pytest
from click.testing import CliRunner

from otelproc.cli import main
from otelproc.cli.help_text import list_examples


@pytest.mark.parametrize("name", main.commands)
def test_help_has_examples_that_parse(name):
    examples = list_examples(CliRunner().invoke(main, [name, "--help"]).output)
    assert examples
    for example in examples:
        assert len(example) <= 76, "with its indentation, the example must fit in 80 columns"
        words = itertools.takewhile(lambda word: word not in ("|", ">"), shlex.split(example, comments=True))
        _, command_name, *arguments = words
        assert command_name == name
        main.commands[name].make_context(name, arguments).close()
