"""Selects the terms of one directed relation, and fits their weights as an additive conditional logit model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit

from kgc_ray.graph.ragged import Ragged
from kgc_ray.io.property_columns import PropertyColumns
from kgc_ray.signals.property_terms import Term, TermEvaluator, TermKind

MIN_EXAMPLES = 20  # facts with a measurement, below which a term is not fitted
MAX_EXAMPLES = 20_000  # bounds the facts to which one directed relation's weights are fitted
MAX_SELECTION_EXAMPLES = 2_000  # bounds those on which its terms are selected
_MAX_EXAMPLES_PER_ANSWER = 8  # for value terms, so that one frequent answer's value does not look significant
_NEGATIVE_COUNT = 8  # for each fact
_WALK_COUNT = 32  # random walks for each fact, from whose ends its plausible negatives are taken
_MAX_COLUMNS = 24  # of each end of a relation; those that the most entities have are kept
_MAX_CROSS_COLUMNS = 4  # of each end that are also compared with the other end's differently named columns
_MAX_VALUE_TERMS = 3  # for one directed relation
_MAX_PAIR_TERMS = 6  # for one directed relation, including peer terms
_MAX_BINS = 24  # of one term, by quantiles or by category
_PRIOR_COUNT = 2.0  # pseudo-facts in each bin, which shrink its weight toward 0
_PASSES = 6  # over the selected terms
_MIN_DEVIANCE = 15.0  # that a term must explain, in addition to `_MIN_DEVIANCE_PER_BIN`
_MIN_DEVIANCE_PER_BIN = 2.0  # twice the mean under chance
_MIN_RANGE_OVERLAP = 0.1  # fraction of their joint range that two number properties must share to be subtracted
# The term that compares two columns, by their kind.
_COMPARISONS: dict[str, TermKind] = {
    "location": "distance",
    "date": "difference",
    "number": "difference",
    "category": "match",
}


@dataclass(frozen=True)
class _Examples:
    """Facts, each with negative candidates."""

    entities: np.ndarray  # [facts]: the query entity
    candidates: np.ndarray  # [facts, 1 + negatives], with the answer first
    is_usable: np.ndarray  # like `candidates`

    @classmethod
    def from_negatives(cls, entities: np.ndarray, answers: np.ndarray, negatives: np.ndarray) -> "_Examples":
        """A negative that equals the query entity is not used."""
        candidates = np.column_stack([answers, negatives])
        return cls(entities, candidates, (candidates != entities[:, None]) | (np.arange(candidates.shape[1]) == 0))

    def take_first(self, count: int) -> "_Examples":
        return _Examples(self.entities[:count], self.candidates[:count], self.is_usable[:count])

    def measure_term(self, evaluator: TermEvaluator, term: Term) -> np.ndarray:
        return np.where(self.is_usable, evaluator.measure_term(term, self.entities, self.candidates), np.nan)


def fit_terms(evaluator: TermEvaluator, excluded: set[str], generator: np.random.Generator) -> list[Term]:
    """Return the fitted terms that predict the evaluator's relation, without the properties named in `excluded`.

    Value terms are contrasted with uniformly drawn entities. The other terms are contrasted with the relation's
    answers at their own frequency, and again with the candidates that short walks reach.
    """
    edges = evaluator.edges.tocoo()
    rows = generator.permutation(np.flatnonzero(edges.row != edges.col))[:MAX_EXAMPLES]
    entities, answers = edges.row[rows], edges.col[rows]
    query_columns, answer_columns = (_list_columns(evaluator.columns, ends, excluded) for ends in (entities, answers))
    if not (query_columns or answer_columns):
        return []

    by_answer = np.argsort(answers, kind="stable")
    kept = np.sort(Ragged(by_answer, np.bincount(answers)).truncate(_MAX_EXAMPLES_PER_ANSWER).values)
    negatives = generator.integers(len(evaluator.graph.entities), size=(len(kept), _NEGATIVE_COUNT))
    value_examples = _Examples.from_negatives(entities[kept], answers[kept], negatives)
    value_terms = list(_propose_value_terms(evaluator.columns, answer_columns))
    value_terms = _select_and_fit(evaluator, value_terms, value_examples, _MAX_VALUE_TERMS)

    examples = _Examples.from_negatives(entities, answers, generator.choice(answers, (len(rows), _NEGATIVE_COUNT)))
    pair_terms = list(_propose_pair_terms(evaluator.columns, query_columns, answer_columns))
    if pair_terms := _select_and_fit(evaluator, pair_terms, examples, _MAX_PAIR_TERMS):
        examples = _Examples.from_negatives(entities, answers, _sample_plausible(evaluator, entities, generator))
        bins = [term.assign_bins(examples.measure_term(evaluator, term)) for term in pair_terms]
        for term, weights in zip(pair_terms, _fit_weights(pair_terms, bins, examples.is_usable), strict=True):
            term.plausible_weights = weights
    return value_terms + pair_terms


def _list_columns(columns: PropertyColumns, entities: np.ndarray, excluded: set[str]) -> list[str]:
    """Return the columns that enough of `entities` have, most frequent first."""
    occurrences = np.bincount(entities, minlength=columns.row_count)
    counts = {
        name: occurrences[holders[np.diff(holders, prepend=-1) > 0]].sum()
        for name in columns.kinds
        if excluded.isdisjoint(columns.get_property_names(name)) and len(holders := columns.get_holders(name))
    }
    return [name for name in sorted(counts, key=lambda name: -counts[name]) if counts[name] >= MIN_EXAMPLES][
        :_MAX_COLUMNS
    ]


def _propose_value_terms(columns: PropertyColumns, names: list[str]) -> Iterator[Term]:
    for name in names:
        if columns.kinds[name] == "category":
            codes, counts = np.unique(columns.get_members(name).indices, return_counts=True)
            categories = columns.distinct_values.take(codes[np.argsort(-counts, kind="stable")[:_MAX_BINS]])
            yield Term(kind="category", answer_column=name, categories=categories.to_pylist())
        elif columns.kinds[name] != "location":
            yield Term(kind="number", answer_column=name)


def _propose_pair_terms(columns: PropertyColumns, query_names: list[str], answer_names: list[str]) -> Iterator[Term]:
    for column_kind, kind in _COMPARISONS.items():
        queries, answers = (
            [n for n in names if columns.kinds[n] == column_kind] for names in (query_names, answer_names)
        )
        for (query_rank, query), (answer_rank, answer) in product(enumerate(queries), enumerate(answers)):
            is_frequent = max(query_rank, answer_rank) < _MAX_CROSS_COLUMNS
            if query == answer or (
                is_frequent and (column_kind != "number" or _have_same_scale(columns, query, answer))
            ):
                yield Term(kind=kind, query_column=query, answer_column=answer)
    yield from (Term(kind="query_peers", query_column=name) for name in query_names)
    yield from (Term(kind="answer_peers", answer_column=name) for name in answer_names)


def _have_same_scale(columns: PropertyColumns, *names: str) -> bool:
    """Return whether the numbers of two properties overlap, as two years do, so that their difference has a meaning."""
    samples = [numbers[np.isfinite(numbers)] for numbers in map(columns.get_numbers, names)]
    if not all(map(len, samples)):
        return False
    lows, highs = np.transpose([np.percentile(sample, [10, 90]) for sample in samples])
    return bool(highs.min() - lows.max() > _MIN_RANGE_OVERLAP * (highs.max() - lows.min()))


def _select_and_fit(evaluator: TermEvaluator, terms: list[Term], examples: _Examples, max_count: int) -> list[Term]:
    """Return up to `max_count` of `terms`, by forward selection, with their edges and weights."""
    subset = examples.take_first(MAX_SELECTION_EXAMPLES)
    proposals = [(term, bins) for term in terms if (bins := _choose_bins(evaluator, term, subset)) is not None]
    selected: list[Term] = []
    odds = subset.is_usable.astype(np.float64)
    while proposals and len(selected) < max_count:
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        gains = np.array([_compute_gain(term, bins, probabilities) for term, bins in proposals])
        proposals = [proposals[index] for index in np.argsort(-gains, kind="stable") if gains[index] > 0]
        if proposals:
            term, bins = proposals.pop(0)
            selected.append(term)
            odds *= np.exp(_fit_weights([term], [bins], odds)[0])[bins]

    fitted = [(term, bins) for term in selected if (bins := _choose_bins(evaluator, term, examples)) is not None]
    selected = [term for term, _ in fitted]
    all_weights = _fit_weights(selected, [bins for _, bins in fitted], examples.is_usable)
    for term, weights in zip(selected, all_weights, strict=True):
        term.weights = weights
    return selected


def _choose_bins(evaluator: TermEvaluator, term: Term, examples: _Examples) -> np.ndarray | None:
    """Set `term.edges`, and return the bins of `examples`. None if too few facts have a measurement."""
    measurements = examples.measure_term(evaluator, term)
    positives, negatives = (values[np.isfinite(values)] for values in (measurements[:, 0], measurements[:, 1]))
    if len(positives) < MIN_EXAMPLES:
        return None
    if term.kind in ("category", "match"):
        edges = np.arange(len(term.categories) or 1)
    else:
        # Quantiles that are evenly spaced in log-odds resolve the tails, such as the shortest distances.
        sample = np.concatenate([positives, negatives])
        limit = np.log(len(sample) / _PRIOR_COUNT / 4)
        fractions = expit(np.linspace(-limit, limit, min(round(len(sample) ** 0.35), _MAX_BINS)))
        edges = np.quantile(sample, fractions, method="lower")
    term.edges = np.unique(edges).tolist()
    return term.assign_bins(measurements)


def _count_bins(term: Term, bins: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the observed and the expected number of facts in each bin but bin 0, scaled to the same total."""
    observed = np.bincount(bins[:, 0], minlength=len(term.edges) + 2)[1:]
    expected = np.bincount(bins.ravel(), probabilities.ravel(), len(term.edges) + 2)[1:]
    return observed, expected * observed.sum() / max(expected.sum(), 1e-9)


def _estimate_factors(term: Term, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each bin's factor on the odds: the ratio of the two counts, with a gamma prior."""
    factors = (observed + _PRIOR_COUNT) / (expected + _PRIOR_COUNT)
    if term.group == "peer":  # a fact is left out of its own count, and a free function could detect that
        factors = isotonic_regression(factors, weights=expected + _PRIOR_COUNT).x
    return np.asarray(factors)


def _compute_gain(term: Term, bins: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the deviance that `term` would explain, minus the threshold for selecting it."""
    observed, expected = _count_bins(term, bins, probabilities)
    factors = _estimate_factors(term, observed, expected)
    deviance = 2 * (observed @ np.log(factors) - expected @ (factors - 1))
    return float(deviance - _MIN_DEVIANCE - _MIN_DEVIANCE_PER_BIN * np.count_nonzero(expected))


def _fit_weights(terms: list[Term], all_bins: list[np.ndarray], initial_odds: np.ndarray) -> list[list[float]]:
    """Return each term's weights, by iterative scaling. A missing value keeps the weight 0."""
    odds = initial_odds.astype(np.float64)
    all_factors = [np.ones(len(term.edges) + 2) for term in terms]
    for _ in range(_PASSES):
        for term, bins, factors in zip(terms, all_bins, all_factors, strict=True):
            observed, expected = _count_bins(term, bins, odds / odds.sum(axis=1, keepdims=True))
            step = np.append(1, _estimate_factors(term, observed, expected / factors[1:])) / factors
            factors *= step
            odds *= step[bins]
    return [np.log(factors).round(3).tolist() for factors in all_factors]


def _sample_plausible(evaluator: TermEvaluator, entities: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return [entities, negatives]: answers of other queries that are two or three steps away, and not known answers.

    Where the walks find too few, the rest are the query entity itself.
    """
    neighbours = evaluator.graph.neighbours

    def take_step(sources: np.ndarray) -> np.ndarray:
        offsets = (generator.random(sources.shape) * neighbours.lengths[sources]).astype(np.int64)
        return np.asarray(neighbours.values[neighbours.starts[sources] + offsets])

    ends = take_step(take_step(np.repeat(entities[:, None], _WALK_COUNT, axis=1)))
    ends[:, _WALK_COUNT // 2 :] = take_step(ends[:, _WALK_COUNT // 2 :])
    is_answer_type = evaluator.edges.sum(axis=0) > 0
    is_usable = is_answer_type[ends] & (evaluator.find_answers(entities, ends) == 0) & (ends != entities[:, None])
    first_usable = np.argsort(~is_usable, axis=1, kind="stable")[:, :_NEGATIVE_COUNT]
    return np.take_along_axis(np.where(is_usable, ends, entities[:, None]), first_usable, axis=1)
