"""Feature names for the models of release 0.1.0, which have format 1 and store no names.

The tables record the column order of those models. They are literals, independent of the signals' code, and must not
change when a signal gains a feature.
"""

from collections.abc import Sequence

from kgc_ray.models.fused.layout import SHORTLIST_GROUP, FeatureLayout, FeatureNames
from kgc_ray.models.fused.signal_set import SignalSet
from kgc_ray.signals.base import Signal

_SIMILARITY_SCORES = "peer_answers similarity"
_SIMILARITY = """
    peer_answer_score same_answer_similarity_max same_answer_similarity_mean
    candidate_neighbour_similarity_max candidate_neighbour_similarity_mean
"""
_VECTOR_SIMILARITY = """
    known_answer_similarity_max known_answer_similarity_mean
    query_neighbour_similarity_max query_neighbour_similarity_mean
"""
_TEMPORAL_SIMILARITY = """
    candidate_neighbour_similarity_same_time_max candidate_neighbour_similarity_near_time_max
    candidate_neighbour_similarity_decayed_sum
    same_answer_similarity_same_time_max same_answer_similarity_near_time_max same_answer_similarity_decayed_sum
"""
_TEMPORAL_VECTOR_SIMILARITY = """
    query_neighbour_similarity_same_time_max query_neighbour_similarity_same_time_mean
    query_neighbour_similarity_near_time_max query_neighbour_similarity_near_time_mean
"""
_EMBEDDING = (
    f"score {_SIMILARITY_SCORES}",
    "inverse_score inverse_baseline_score baseline_score inverse_score_margin log_prob {vector_similarity}",
)

# Group -> (dense scores, features), separated by white space. `{similarity}` and `{vector_similarity}` stand for the
# blocks above, which include the temporal ones if the training graph is temporal.
_FORMAT_1_NAMES = {
    SHORTLIST_GROUP: (
        "",
        """
        log_prob log_prob_gap log_rank remainder_log_prob log_known_answer_count is_new_entity is_new_relation is_fold
        """,
    ),
    "constants": (
        "rule_score confidence_sum",
        """
        best_confidence inverse_best_confidence
        log_second_confidence log_confidence_sum log_best_pca_confidence log_squared_pca_confidence_sum
        log_inverse_best_confidence log_inverse_second_confidence log_inverse_confidence_sum
        log_inverse_best_answer_fraction log_inverse_squared_confidence_sum
        """,
    ),
    "cosign": ("shifted_log_prob", "is_enabled probability"),
    "embedding": _EMBEDDING,
    "kermit": (
        f"logit {_SIMILARITY_SCORES}",
        "is_enabled log_prob candidate_neighbour_logit_max candidate_neighbour_logit_mean {vector_similarity}",
    ),
    "neighbours": (_SIMILARITY_SCORES, "{similarity}"),
    "paths": (
        "rule_score confidence_sum random_walk",
        """
        best_confidence second_confidence log_second_confidence log_discounted_confidence_sum
        log_best_confidence_1_hop log_best_confidence_2_hops log_best_confidence_3_or_more_hops
        log_confidence_sum_1_hop log_confidence_sum_2_hops log_confidence_sum_3_or_more_hops
        log_path_count_1_hop log_path_count_2_hops log_path_count_3_or_more_hops
        """,
    ),
    "priors": (
        "log_answer_count compatibility_geometric_mean log_degree is_query_entity self_loop_prior",
        """
        compatibility_mean compatibility_max is_never_answer log_query_count
        log_relation_count has_no_facts has_self_loop is_query_entity_with_self_loop
        query_compatibility_mean query_compatibility_max query_compatibility_geometric_mean
        query_log_degree query_log_relation_count query_has_no_facts query_has_self_loop
        query_has_no_answers query_log_answer_count query_log_inverse_answer_count
        relation_log_size relation_log_fan_out relation_single_answer_fraction
        inverse_log_fan_out inverse_single_answer_fraction relation_self_loop_fraction is_head_query
        """,
    ),
    "projection": ("score", "log_prob projected_similarity"),
    "regression": (
        "log_prediction",
        """
        prediction prediction_arcsinh has_no_prediction
        inverse_prediction inverse_prediction_arcsinh has_no_inverse_item
        """,
    ),
    "temporal-embedding": _EMBEDDING,
    "text": (
        _SIMILARITY_SCORES,
        """
        {vector_similarity} query_neighbourhood_cosine answer_centroid_cosine
        candidate_neighbourhood_cosine neighbourhoods_cosine query_centroid_cosine
        """,
    ),
    "time": (
        "rule_score confidence_sum two_hop_walk",
        """
        best_confidence
        log_best_confidence_lag_0 log_best_confidence_lag_1 log_best_confidence_lag_2_to_8
        log_best_confidence_lag_over_8
        log_confidence_sum_lag_0 log_confidence_sum_lag_1 log_confidence_sum_lag_2_to_8 log_confidence_sum_lag_over_8
        log_any_relation_count_decay_0_3 log_any_relation_count_decay_2 log_any_relation_count_decay_10
        log_any_relation_count_decay_60 log_any_relation_count_no_decay
        log_same_direction_count_decay_0_3 log_same_direction_count_decay_2 log_same_direction_count_decay_10
        log_same_direction_count_decay_60 log_same_direction_count_no_decay
        log_same_relation_count_decay_0_3 log_same_relation_count_decay_2 log_same_relation_count_decay_10
        log_same_relation_count_decay_60 log_same_relation_count_no_decay
        log_inverse_relation_count_decay_0_3 log_inverse_relation_count_decay_2 log_inverse_relation_count_decay_10
        log_inverse_relation_count_decay_60 log_inverse_relation_count_no_decay
        log_earlier_count_decay_2 log_previous_edge_proximity log_next_edge_proximity
        log_previous_same_relation_proximity log_next_same_relation_proximity
        log_common_neighbours_query_same_time_candidate_same_time
        log_common_neighbours_query_same_time_candidate_within_5
        log_common_neighbours_query_same_time_candidate_any_time
        log_common_neighbours_query_within_5_candidate_same_time
        log_common_neighbours_query_within_5_candidate_within_5
        log_common_neighbours_query_within_5_candidate_any_time
        log_common_neighbours_query_any_time_candidate_same_time
        log_common_neighbours_query_any_time_candidate_within_5
        log_common_neighbours_query_any_time_candidate_any_time
        log_candidate_edge_count_within_0 log_candidate_edge_count_within_1 log_candidate_edge_count_within_5
        log_candidate_edge_count_within_30
        log_candidate_relation_count_within_0 log_candidate_relation_count_within_1
        log_candidate_relation_count_within_5
        log_query_edge_count_within_0 log_query_edge_count_within_1 log_query_edge_count_within_5
        log_query_edge_count_within_30
        log_query_relation_count_within_0 log_query_relation_count_within_1 log_query_relation_count_within_5
        log_mean_compatibility log_max_compatibility log_geometric_mean_compatibility
        """,
    ),
    "wording": (
        """
        answers_of_similar_by_suffix answers_of_similar_by_name answers_of_similar_by_answers
        answer_word_cosine category_cosine_cubed
        """,
        """
        category_name_cosine category_half_cosine
        category_one_word_cosine category_two_words_cosine category_three_words_cosine
        category_query_end_cosine query_category_query_end_cosine best_category_cosine categories_cosine
        half_cosine name_cosine query_word_cosine
        centroid_of_similar_by_name_cosine centroid_of_similar_by_suffix_cosine centroid_of_similar_by_answers_cosine
        first_hop_name_similarity first_hop_suffix_similarity second_hop_name_similarity second_hop_suffix_similarity
        answer_word_cosine_max answer_word_cosine_std
        relation_name_similarity_max relation_suffix_similarity_max relation_answers_similarity_max
        """,
    ),
    "words": (
        f"{_SIMILARITY_SCORES} mentioned_by_query mentions_query name_overlap",
        """
        {similarity} candidate_neighbour_mention_max same_answer_name_overlap_max candidate_neighbour_name_overlap_max
        """,
    ),
}


def get_format_1_names(group: str, *, is_temporal: bool) -> FeatureNames:
    """Return the names of the columns that release 0.1.0 stored for `group`, a built-in signal or the shortlist."""
    similarity = _SIMILARITY
    vector_similarity = _SIMILARITY + _VECTOR_SIMILARITY
    if is_temporal:
        similarity += _TEMPORAL_SIMILARITY
        vector_similarity += _TEMPORAL_SIMILARITY + _TEMPORAL_VECTOR_SIMILARITY
    dense_scores, features = _FORMAT_1_NAMES[group]
    features = features.format(similarity=similarity, vector_similarity=vector_similarity)
    return FeatureNames(dense_scores=tuple(dense_scores.split()), features=tuple(features.split()))


def infer_feature_layout(signals: Sequence[Signal]) -> FeatureLayout:
    """Return the layout of a model that stores no names. `signals` are bound to its training graph.

    The table cannot know a signal that a user added to release 0.1.0, so its arrays are taken in their present order.
    """
    is_temporal = signals[0].training_graph.is_temporal
    layout = {SHORTLIST_GROUP: get_format_1_names(SHORTLIST_GROUP, is_temporal=is_temporal)}
    for signal in signals:
        if signal.name in _FORMAT_1_NAMES:
            layout[signal.name] = get_format_1_names(signal.name, is_temporal=is_temporal)
        else:
            layout |= SignalSet((signal,)).read_feature_names()
    return layout
