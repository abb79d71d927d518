"""The `audit` command."""

from typing import Annotated

from typer import Option

from kgc_ray.cli import options as common
from kgc_ray.errors import SettingsError


def audit_model(
    model: common.ModelPath,
    out: Annotated[str, Option(help="The file to write: .tsv, .csv, .jsonl or .parquet.")],
    top: Annotated[int, Option(min=1, help="Maximum number of facts, or of pairs.")] = 1_000,
    duplicates: Annotated[bool, Option("--duplicates", help="Find pairs of entities that are one.")] = False,
    relations: common.Relations = None,
    types: Annotated[list[str] | None, Option("--type", help="With --duplicates, only this type. Repeatable.")] = None,
    workers: common.Workers = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Find the known facts that are likeliest to be wrong, or duplicate entities."""
    if duplicates and relations:
        raise SettingsError(f"--relation {relations[0]} selects facts. With --duplicates, select entities by --type.")
    if types and not duplicates:
        raise SettingsError(f"--type {types[0]} selects entities. Add --duplicates, or select facts by --relation.")

    from kgc_ray.cli import output
    from kgc_ray.pipeline.audit import audit_to_file

    result = audit_to_file(
        model,
        out,
        top=top,
        duplicates=duplicates,
        relations=relations or None,
        types=types or None,
        workers=workers,
        address=address,
    )
    output.print_result(result, as_json=json)
