"""Rejects an option that takes one value and is given several. The parser alone would keep the last."""

from copy import copy
from typing import Any

from typer.core import TyperGroup

from whynext.errors import InputError


class SingleValueGroup(TyperGroup):
    """The root command. It checks the options of every subcommand, at any depth, before any of them runs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check_repeated_options(self, args)
        return super().parse_args(ctx, args)


def _check_repeated_options(command: Any, arguments: list[str]) -> None:
    """Parse `arguments` as if every option were repeatable. Other usage errors are left to the real parse."""
    collector = copy(command)
    collector.params = [copy(parameter) for parameter in command.params]
    single_options = [
        parameter
        for parameter in collector.params
        if parameter.param_type_name == "option" and not parameter.multiple and not parameter.count
    ]
    for option in single_options:
        option.multiple = True
    context = command.context_class(collector, resilient_parsing=True)
    values, remaining, _ = collector.make_parser(context).parse_args(list(arguments))
    for option in single_options:
        # The message omits the values, since a URL may hold a password.
        if (value_count := len(set(values.get(option.name, ())))) > 1:
            name = "/".join([*option.opts, *option.secondary_opts])
            raise InputError(f"{name} takes one value, and was given {value_count} different ones. Give it once.")
    if remaining and isinstance(command, TyperGroup) and (subcommand := command.get_command(context, remaining[0])):
        _check_repeated_options(subcommand, remaining[1:])
