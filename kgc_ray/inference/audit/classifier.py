"""Tells known facts from generated errors, and converts that to the probability that a known fact is wrong."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

from kgc_ray.errors import QueryError
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.inference.audit.features import FactFeatures
from kgc_ray.inference.audit.folds import KNOWN, PLAUSIBLE_CORRUPTION, Examples
from kgc_ray.inference.audit.kernels import PATH_KEY_COUNT

_CLASSIFIER_COUNT = 3  # each scores every third fold, and is trained on the others
_MAX_TRAINING_EXAMPLES = 150_000  # per classifier
_MAX_RELATION_CATEGORIES = 255  # scikit-learn's limit; the smallest relations share the last category
_BOOSTING_OPTIONS = {
    "max_iter": 200,
    "learning_rate": 0.06,
    "max_leaf_nodes": 24,
    "min_samples_leaf": 30,
    "l2_regularization": 10.0,
    "max_features": 0.25,
    "max_bins": _MAX_RELATION_CATEGORIES,
    "early_stopping": False,
    "random_state": 0,
}
_PATH_SMOOTHING_COUNT = 2.0  # pseudo-count of each path type among known facts
_THRESHOLD_QUANTILES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)  # of the corruptions' scores, for estimating the error rate
_MARGIN_DEVIATIONS = 5  # standard deviations in that estimate's upper confidence limit
_MAX_ERROR_RATE = 0.1  # a higher estimate more likely means that the classifier cannot separate errors from facts
_PRIOR_PARAMETERS = (1.0, 0.0, 2.0)  # of the calibration: its slope, its offset and the weight of saturation
_MAX_SATURATION = 1.5  # odds times error rate; above 1, they differ only by noise
_MIN_SLOPE = 0.1  # of the calibration, so that it keeps the order of the scores


@dataclass(frozen=True)
class ErrorClassifier:
    """Gradient-boosted trees, cross-fitted so that none scores a fact that it was trained on."""

    classifiers: list[HistGradientBoostingClassifier]
    path_counts: np.ndarray  # [2, path keys]: occurrences among known facts and among corruptions
    relation_categories: np.ndarray  # [relations]
    corruption_ratio: float  # corruptions per known fact in training

    @classmethod
    def fit(cls, graph: Graph, examples: Examples) -> tuple[Self, np.ndarray]:
        """Return the fitted classifier, and the score [examples] of `score_facts` for each of `examples`."""
        labels = examples.kinds != KNOWN
        path_keys = examples.features.path_keys
        size_ranks = np.argsort(np.argsort(-graph.relation_sizes, kind="stable"))
        categories = np.minimum(size_ranks, _MAX_RELATION_CATEGORIES - 1)
        model = cls([], _count_paths(path_keys, labels), categories, labels.sum() / (~labels).sum())
        if any(len(set(labels[examples.folds % _CLASSIFIER_COUNT != index])) < 2 for index in range(_CLASSIFIER_COUNT)):
            raise QueryError(f"The graph's {len(graph.facts):,} fact(s) are too few to audit. Add more facts.")
        blocks = []
        for fold in np.unique(examples.folds):
            rows = np.flatnonzero(examples.folds == fold)
            features = FactFeatures(examples.features.values[rows], path_keys.take(rows))
            other_counts = model.path_counts - _count_paths(features.path_keys, labels[rows])
            blocks.append(model._build_inputs(graph.facts.relations[examples.rows[rows]], features, other_counts))
        inputs = np.concatenate(blocks)
        del blocks
        scores = np.zeros(len(inputs))
        for index in range(_CLASSIFIER_COUNT):
            is_scored = examples.folds % _CLASSIFIER_COUNT == index
            rows = np.random.default_rng(index).permutation(np.flatnonzero(~is_scored))[:_MAX_TRAINING_EXAMPLES]
            classifier = HistGradientBoostingClassifier(categorical_features=[0], **_BOOSTING_OPTIONS)
            with threadpool_limits(1, "openmp"):  # sums, and so the trees, would depend on the thread count
                model.classifiers.append(classifier.fit(inputs[rows], labels[rows]))
            scores[is_scored] = model._score_inputs(index, inputs[is_scored])
        return model, scores

    def score_facts(self, fold: int, relations: np.ndarray, features: FactFeatures) -> np.ndarray:
        """Return [facts]: the log of how much likelier each fact's features are for a corruption than for a fact."""
        return self._score_inputs(fold, self._build_inputs(relations, features, self.path_counts))

    def _score_inputs(self, fold: int, inputs: np.ndarray) -> np.ndarray:
        with threadpool_limits(1, "openmp"):  # threads that synchronize after each tree stall on a busy machine
            log_odds = self.classifiers[fold % _CLASSIFIER_COUNT].decision_function(inputs)
        return np.asarray(log_odds - np.log(self.corruption_ratio))

    def _build_inputs(self, relations: np.ndarray, features: FactFeatures, path_counts: np.ndarray) -> np.ndarray:
        """Return the relation's category, the features, and statistics of the log odds of each fact's path types."""
        keys = features.path_keys
        known_counts, corruption_counts = path_counts[:, keys.values]
        log_odds = np.log(known_counts + _PATH_SMOOTHING_COUNT) - np.log(
            corruption_counts / self.corruption_ratio + _PATH_SMOOTHING_COUNT
        )
        maxima, minima = np.zeros((2, len(keys)))
        np.maximum.at(maxima, keys.row_indices, log_odds)
        np.minimum.at(minima, keys.row_indices, log_odds)
        sums = keys.sum_rows(log_odds)
        path_features = [maxima, minima, sums, sums / np.maximum(keys.lengths, 1)]
        columns = [self.relation_categories[relations], features.values, *path_features]
        return np.nan_to_num(np.column_stack(columns).astype(np.float32), copy=False)


def calibrate_scores(scores: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the log odds that each known fact is wrong, and the estimated fraction of facts that are.

    The known facts are a mixture of true facts and errors, which are assumed to score as the plausible
    corruptions do. Given the error rate, a monotonic map from `scores` to the log likelihood ratio of an error is
    fitted by the likelihood of which examples are corruptions.
    """
    known = scores[kinds == KNOWN]
    corrupted = scores[kinds == PLAUSIBLE_CORRUPTION if PLAUSIBLE_CORRUPTION in kinds else kinds != KNOWN]
    error_rate = _estimate_error_rate(known, corrupted)
    rate_logit, log_size_ratio = logit(error_rate), np.log(len(corrupted) / len(known))

    def compute_log_ratios(values: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        # The classifier's known facts include the errors, so its odds saturate near 1 / error_rate.
        saturation = np.minimum(error_rate * np.exp(values), _MAX_SATURATION)
        return np.asarray(parameters[0] * values + parameters[1] + parameters[2] * saturation)

    def compute_loss(parameters: np.ndarray) -> float:
        loss = np.square(parameters - _PRIOR_PARAMETERS).sum() / 2
        for values, sign in ((known, 1), (corrupted, -1)):
            log_ratios = compute_log_ratios(values, parameters)
            log_density_ratios = np.logaddexp(0, rate_logit) - np.logaddexp(rate_logit, -log_ratios)
            loss += np.logaddexp(0, sign * (log_density_ratios + log_size_ratio)).sum()
        return float(loss)

    parameters = minimize(compute_loss, _PRIOR_PARAMETERS, bounds=[(_MIN_SLOPE, None), (None, None), (0, None)]).x
    return compute_log_ratios(known, parameters) + rate_logit, error_rate


def _estimate_error_rate(known: np.ndarray, corrupted: np.ndarray) -> float:
    """Return the fraction of `known` scores above a threshold, divided by that of the `corrupted` scores.

    That ratio bounds the error rate from above. The threshold is the one with the lowest upper confidence limit.
    """
    thresholds = np.quantile(corrupted, _THRESHOLD_QUANTILES)[:, None]
    counts = (known >= thresholds).sum(axis=1) + 0.5
    rates = counts / len(known) / (corrupted >= thresholds).mean(axis=1)
    return float(min(rates[np.argmin(rates * (1 + _MARGIN_DEVIATIONS / np.sqrt(counts)))], _MAX_ERROR_RATE))


def _count_paths(path_keys: Ragged, labels: np.ndarray) -> np.ndarray:
    """Return [2, path keys]: the occurrences of each key in the rows whose label is false, and true."""
    indices = path_keys.values + PATH_KEY_COUNT * labels[path_keys.row_indices]
    return np.bincount(indices, minlength=2 * PATH_KEY_COUNT).astype(np.int32).reshape(2, -1)
