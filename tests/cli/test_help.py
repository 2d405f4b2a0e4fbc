"""`--help` shows every flag under a topic, and its examples are valid commands."""

import re
import shlex

import pytest

from prelite import Pipeline
from prelite.cli import flags, main, opt
from prelite.cli.opt import arguments

COMMANDS = ["convert", "inspect", "verify", "prepare", "finish"]


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        opt.main(["--help"]) if command == "opt" else parse([command, "--help"])
    return capsys.readouterr().out


def parse(words):
    return main.build_parser().parse_args(words)


def examples_in(text):
    lines = text.partition("\nexamples:\n")[2].replace("\\\n", "").splitlines()
    examples = [words for line in lines if (words := shlex.split(line, comments=True))]
    assert examples
    return examples


def flags_in(text):
    return set(re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w-]+)", text))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_stands_under_its_topic(command, capsys):
    text = help_of(command, capsys)
    shown = {each.partition(":\n")[0]: flags_in(each) for each in text.split("\n\n")}
    assert shown.pop("options") <= {"--help", "--output", "--source", "--verbose"}
    for topic, names in shown.items():
        assert names <= set(flags.TOPICS.get(topic, ()))
    accepted = vars(parse(examples_in(text)[0][1:])).keys() - {"model", "file", "run", "version"}
    assert flags_in(text) == {"--help", *(f"--{name.replace('_', '-')}" for name in accepted)}


def test_every_flag_belongs_to_a_command(capsys):
    shown = flags_in("".join(help_of(command, capsys) for command in COMMANDS))
    assert {name for names in flags.TOPICS.values() for name in names} <= shown


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_parse(command, capsys):
    for words in examples_in(help_of(command, capsys)):
        assert words[:2] == ["prelite", command]
        parse(words[1:])


def test_the_examples_of_prelite_opt_name_real_passes(capsys):
    for _, *words in examples_in(help_of("opt", capsys)):
        for step in arguments.parse_arguments(words).steps:
            assert str(Pipeline.parse(step))
