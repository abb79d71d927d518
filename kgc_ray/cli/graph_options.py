"""The options that control how a graph's files are read, shared by several commands."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Option

from kgc_ray.cli.options import Encoding
from kgc_ray.errors import SettingsError

GraphOptions = dict[str, Any]  # keyword arguments of `load_graph`
Command = Callable[..., None]

_COLUMN_HELP = (
    "Assign a role to a column, by its name or its position from 1. "
    "The roles are head, relation, tail, time, verdict, id, name, description, types."
)
_OPTIONS = {
    "entities": Annotated[str | None, Option(help="A table of entity ids, names, descriptions and types.")],
    "properties": Annotated[
        str | None, Option(metavar="FILE", help="A table of entity properties with the columns id, property, value.")
    ],
    "negatives": Annotated[str | None, Option(metavar="FILE", help="A table of facts that are known to be false.")],
    "columns": Annotated[list[str] | None, Option("--column", metavar="ROLE=NAME", help=_COLUMN_HELP)],
    "date_format": Annotated[
        str | None, Option(help="day-first, month-first, excel, unix, steps, or a pattern like %d/%m/%y.")
    ],
    "encoding": Encoding,
    "separator": Annotated[str | None, Option(help="The field delimiter: one character, tab or space.")],
    "sheet": Annotated[str | None, Option(help="Read only this sheet of a workbook.")],
    "split_by": Annotated[
        Literal["random", "date"] | None, Option(help="How facts are held out.", show_default="random")
    ],
}


def add_graph_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds these options, except `excluded_names`, to a command's signature.

    The command's parameter `graph_options` is hidden from Typer, and receives the options that the user set.
    """
    names = [name for name in _OPTIONS if name not in excluded_names]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            graph_options = {name: value for name in names if (value := arguments.pop(name))}
            if "columns" in graph_options:
                graph_options["columns"] = _parse_columns(graph_options["columns"])
            command(graph_options=graph_options, **arguments)

        parameters = [
            parameter for name, parameter in inspect.signature(command).parameters.items() if name != "graph_options"
        ]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_OPTIONS[name])
            for name in names
        ]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parse_columns(assignments: list[str]) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments):
        raise SettingsError("Write --column as ROLE=NAME, like --column head=employee.")
    return {role.strip(): name for role, name in (assignment.split("=", 1) for assignment in assignments)}
