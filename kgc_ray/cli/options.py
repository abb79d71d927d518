"""Arguments and options that several commands take."""

from typing import Annotated, Literal

from typer import Argument, Option

from kgc_ray.models.registry import DEFAULT_METHOD, list_method_names

GraphName = Annotated[str, Argument(metavar="GRAPH", help="places, a benchmark's name, a file, a directory or s3://…")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A directory that `kgc train` wrote.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Context = Annotated[Literal["all", "train"], Option(help="The facts that the model reads: all, or train only.")]
Encoding = Annotated[
    str | None, Option(help="The encoding of text files.", show_default="UTF-8, or by byte-order mark")
]
FactsOut = Annotated[str, Option(help="The file to write: .tsv, .csv, .jsonl, .parquet, .nt or .ttl.")]
Relations = Annotated[list[str] | None, Option("--relation", help="Only this relation. Repeatable.")]
AnswerTypes = Annotated[list[str] | None, Option("--type", help="Only answers of this type. Repeatable.")]
EvidenceTypes = Annotated[
    list[str] | None, Option("--evidence-type", help="Only evidence through entities of this type. Repeatable.")
]
EvidenceRelations = Annotated[
    list[str] | None, Option("--evidence-relation", help="Only evidence along this relation. Repeatable.")
]

Method = Annotated[str | None, Option(help=f"One of {', '.join(list_method_names())}.", show_default=DEFAULT_METHOD)]
RecipeName = Annotated[str | None, Option(help="A recipe's name or YAML file. Join several with +.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting.")]

LLM_HELP = "vllm:MODEL, hf:MODEL, or openai:MODEL with --llm-url."
OptionalLlm = Annotated[str | None, Option(help=LLM_HELP)]
LlmUrl = Annotated[str | None, Option(help="An OpenAI-compatible server. Its key is read from OPENAI_API_KEY.")]
RelationLlm = Annotated[str | None, Option(help="A separate LLM for the relation phrases.")]
MaxCalls = Annotated[int | None, Option(min=0, help="Maximum number of LLM calls, including retries.")]

DiscardUpdates = Annotated[
    bool,
    Option("--discard-updates", help="With --force, drop the updates of the replaced model instead of keeping them."),
]

Workers = Annotated[int | None, Option(min=1, help="Run on Ray with this many workers.")]
Address = Annotated[str | None, Option(help="Run on this Ray cluster: HOST:PORT, or auto.")]
