"""The choice among competing columns, tables without a header, and the remedies that errors suggest."""

import re
from datetime import date

import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io.load import read_tables
from tests.helpers import list_fact_ids

FACTS = [("oak", "shades", "fern"), ("fern", "shades", "moss"), ("moss", "covers", "oak"), ("ivy", "covers", "oak")]
FACTS += [("ivy", "shades", "moss"), ("moss", "covers", "ivy")]
MANY_FACTS = [(f"a{n}", ("near", "above")[n % 2], f"a{(n * 7 + 1) % 60}") for n in range(60)]


def write_table(directory, header, template, facts=FACTS):
    rows = [template.format(h=h, r=r, t=t, n=n, bit=n % 2) for n, (h, r, t) in enumerate(facts)]
    (directory / "facts.csv").write_text("\n".join([header, *rows]).strip("\n") + "\n")
    return directory / "facts.csv"


def list_facts(path, **columns):
    graph = load_graph(path, columns=columns)
    return sorted(list_fact_ids(graph, graph.full_graph.facts))


def get_error(path, **columns):
    with pytest.raises(InputError) as error:
        load_graph(path, columns=columns)
    return str(error.value)


def parse_first_remedy(message):
    options = re.search(r"(?:--column \w+=\w+ ?)+", message)[0]
    return dict(re.findall(r"(\w+)=(\w+)", options))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("from,to,type,source", "{h},{t},{r},survey"),
        ("source,subject,predicate,object,relation", "survey,{h},{r},{t},R{n}"),
        ("start,end,source,type,target", "{n},1{n},{h},{r},{t}"),
        ("from,to,subject,predicate,object", "2011-02-1{n},present,{h},{r},{t}"),
        ("s,p,o,t", "{h},{r},{t},x"),
        ("~from,~to,~label,type,source,target", "{h},{t},{r},wet,x,y"),
        ("type,relation,:START_ID,:END_ID,:TYPE", "wet,x,{h},{t},{r}"),
        ("type,start,_start,_end,_type", "wet,x,{h},{t},{r}"),
        ("source,target,type,label", "{h},{t},{r},{r} too"),
        ("0,1,2", "{h},{r},{t}"),
        (",0,1,2", "{n},{h},{r},{t}"),
        ("V1,V2,V3", "{h},{r},{t}"),
        ("_c0,_c1,_c2", "{h},{r},{t}"),
        ("", "/e/{r}/{h}/{t},{r},{h},{t},{{}}"),
    ],
)
def test_the_right_columns_are_chosen(header, template, tmp_path):
    assert list_facts(write_table(tmp_path, header, template)) == sorted(FACTS)


@pytest.mark.parametrize(
    ("header", "template", "facts"),
    [
        ("subject,predicate,object,source,target", "{h},{r},{t},book,reader", FACTS),
        ("source,target,type,label", "{h},{t},{r},x{bit}", FACTS),
        ("source,target,rank,verb,description", "{h},{t},{n},{r},Row {n}.", FACTS),
        ("plant,relation,target,source", "{h},{r},{t},survey", FACTS),
        ("", "{h},{t},{r}", FACTS),
        ("", "{r},{h},{t}", FACTS),
        ("", "{h},{t},{r}", MANY_FACTS),
        ("", "e{n},{h},{r},{t}", FACTS),
        ("", "e{n},{r},{h},{t},0.5", FACTS),
    ],
)
def test_the_first_remedy_for_an_ambiguous_table_gives_the_right_facts(header, template, facts, tmp_path):
    path = write_table(tmp_path, header, template, facts)
    assert list_facts(path, **parse_first_remedy(get_error(path))) == sorted(facts)


@pytest.mark.parametrize("template", ["{h},{t},0.{n}", "{h},{t},2011-02-1{n}", "{h},2011-02-1{n},{t}", "{h},{t}"])
def test_the_first_remedy_for_a_list_of_pairs_gives_one_relation(template, tmp_path):
    path = write_table(tmp_path, "", template)
    graph = load_graph(path, columns=parse_first_remedy(get_error(path)))
    assert sorted(list_fact_ids(graph, graph.full_graph.facts)) == sorted((h, "linked to", t) for h, _, t in FACTS)
    assert graph.full_graph.is_temporal == ("2011" in template)


def test_an_incomplete_or_invalid_selection_is_rejected(tmp_path):
    assert "looks like a header" in get_error(write_table(tmp_path, "who,verb,whom", "{h},{r},{t}"), head="who")
    assert "no column 7" in get_error(write_table(tmp_path, "head,relation,tail", "{h},{r},{t}"), tail=7)


def test_an_explicit_column_overrides_aliases_and_reserved_names(tmp_path):
    path = write_table(tmp_path, "_type,type,from,to,source", "x,{r},{h},{t},{r}")
    assert list_facts(path, relation="type") == list_facts(path, relation="source") == sorted(FACTS)
    assert list_facts(path, head="to", tail="from", relation="2") == sorted(fact[::-1] for fact in FACTS)


def test_a_column_with_a_value_per_row_is_not_the_relation(tmp_path):
    assert list_facts(write_table(tmp_path, "source,target,label,kind", "{h},{t},e{n},{r}", MANY_FACTS)) == sorted(
        MANY_FACTS
    )
    message = get_error(write_table(tmp_path, "source,target,label", "{h},{t},e{n}", MANY_FACTS))
    assert parse_first_remedy(message) == {"relation": "none"}


def test_start_and_end_dates_give_the_time_and_are_never_the_ends(tmp_path):
    path = write_table(tmp_path, "start,end,source,relation,target", "2011-02-1{n},,{h},{r},{t}")
    assert list_facts(path) == sorted(FACTS)
    assert load_graph(path).full_graph.facts.times.min() == date(2011, 2, 10).toordinal()
    tables = read_tables(path)
    assert tables.columns == {
        "facts.csv": {"head": "source", "relation": "relation", "tail": "target", "time": "start"}
    }
    assert tables.ignored_columns == {"facts.csv": ["end"]}

    path = write_table(tmp_path, "plant,type,other,start,end", "{h},{r},{t},199{n},200{n}")
    assert "start and end hold times" in get_error(path)
    assert list_facts(path, head="plant", tail="other") == sorted(FACTS)


@pytest.mark.parametrize("first_fact", [("head", "covers", "tail"), ("source", "shades", "oak"), ("0", "covers", "2")])
def test_a_first_fact_that_resembles_a_header_is_kept(first_fact, tmp_path):
    assert list_facts(write_table(tmp_path, ",".join(first_fact), "{h},{r},{t}")) == sorted([first_fact, *FACTS])


def test_a_first_row_of_numbers_above_numbers_is_a_fact(tmp_path):
    assert list_facts(write_table(tmp_path, "0,1,2", "{n},0,3{n}", FACTS[:1])) == [("0", "0", "30"), ("0", "1", "2")]


def test_an_unrecognized_header_is_not_a_fact(tmp_path):
    path = write_table(tmp_path, "upper,position,lower", "{h},{r},{t}", MANY_FACTS)
    assert "could be a header or a fact" in get_error(path)
    assert "could be a header or a fact" in get_error(path, head=1, relation=2, tail=3)
    assert list_facts(path, head="upper", relation="position", tail="lower") == sorted(MANY_FACTS)


def test_ignoring_the_time_is_suggested_only_for_a_column_without_times(tmp_path):
    assert "time=none" in get_error(write_table(tmp_path, "", "{h},{r},{t},0.{n}"))
    assert "time=none" not in get_error(write_table(tmp_path, "", "{h},{r},{t},2011-02-2{n}\n{h},{r},{t},2011-02-30"))
    assert "time=none" not in get_error(write_table(tmp_path, "", "{h},{r},{t},{n}\n{h},{r},{t},1{n}"))
    assert "--column head=2" in get_error(write_table(tmp_path, "", "e{n},{h},{r},{t}"), time="none")
