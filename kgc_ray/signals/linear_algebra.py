"""Dense and sparse dot products, norms and TF-IDF weights for the similarity signals."""

import numpy as np
import torch
from scipy import sparse

from kgc_ray.graph.jit import compile_kernel, kernel
from kgc_ray.nn.linear import linear

# Maximum number of query rows for the compiled loop. Up to here, BLAS spends longer packing than multiplying.
_MAX_LOOP_ROWS = 8
# Minimum norm, which prevents division by zero.
_MIN_NORM = 1e-9


def compute_dense_products(query_vectors: np.ndarray, entity_vectors: np.ndarray) -> np.ndarray:
    """Multiply `query_vectors` [queries, dim] by `entity_vectors` [entities, dim], giving [queries, entities]."""
    if len(query_vectors) <= _MAX_LOOP_ROWS:
        query_vectors = np.ascontiguousarray(query_vectors, np.float32)
        return np.asarray(_multiply_dense(query_vectors, np.ascontiguousarray(entity_vectors)))
    # NumPy's BLAS threads would compete with the threads that score batches; torch's are disabled meanwhile.
    return linear(torch.from_numpy(query_vectors), torch.from_numpy(entity_vectors)).numpy()


def compute_candidate_products(vectors: np.ndarray, candidates: np.ndarray, *probes: np.ndarray) -> np.ndarray:
    """Return [probes, queries, k]: the dot product of each candidate's vector with each probe of its query.

    `vectors` is [entities, dim], `candidates` is [queries, k], and each of `probes` is [queries, dim].
    """
    return np.asarray(_multiply_candidates(vectors, candidates, np.stack(probes, axis=1, dtype=np.float32)))


def compute_sparse_products(table: sparse.csr_array, rows: np.ndarray, postings: sparse.csr_array) -> np.ndarray:
    """Return `table[rows] @ postings` as a dense [rows, entities] array. Row -1 gives zeros.

    `table` is [documents, terms] and `postings` is [terms, entities].
    """
    # SciPy's `(table[rows] @ postings).toarray()` takes 12 times as long for one row, and 2 to 3 times for 64 rows.
    arrays = (array for matrix in (table, postings) for array in (matrix.indptr, matrix.indices, matrix.data))
    return np.asarray(_multiply_sparse(rows, *arrays, postings.shape[1]))


def normalize_rows(vectors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """L2-normalize `vectors` [..., dim] as float32, into `out` if it is given."""
    return np.asarray(np.divide(vectors, compute_norms(vectors)[..., None], out=out), np.float32)


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the positive L2 norms of `vectors` [..., dim], without the copy that `np.linalg.norm` makes."""
    return np.asarray(np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors)), _MIN_NORM))


def weight_terms(terms: sparse.csr_array, weights: np.ndarray) -> sparse.csr_array:
    """Replace each entry of `terms` [documents, terms] by its term's weight, and L2-normalize the rows.

    `weights` is [terms], typically IDF. Terms with weight 0 are dropped.
    """
    # scikit-learn's TfidfTransformer would add a dependency and 0.9 s of import time for these four SciPy calls.
    weighted = sparse.csr_array((weights[terms.indices], terms.indices.copy(), terms.indptr.copy()), terms.shape)
    weighted.eliminate_zeros()
    weighted.data /= np.repeat(np.sqrt((weighted * weighted).sum(axis=1)), np.diff(weighted.indptr))
    return weighted.astype(np.float32)


@compile_kernel(fastmath=True)
def _multiply_candidates(vectors: np.ndarray, candidates: np.ndarray, probes: np.ndarray) -> np.ndarray:
    products = np.empty((probes.shape[1], *candidates.shape), np.float32)
    for row in range(len(candidates)):
        for column, candidate in enumerate(candidates[row]):
            for probe in range(probes.shape[1]):
                product = np.float32(0)
                for axis in range(vectors.shape[1]):
                    product += vectors[candidate, axis] * probes[row, probe, axis]
                products[probe, row, column] = product
    return products


@compile_kernel(fastmath=True)
def _multiply_dense(query_vectors: np.ndarray, entity_vectors: np.ndarray) -> np.ndarray:
    products = np.empty((len(query_vectors), len(entity_vectors)), np.float32)
    for entity in range(len(entity_vectors)):
        for row in range(len(query_vectors)):
            product = np.float32(0)
            for axis in range(query_vectors.shape[1]):
                product += query_vectors[row, axis] * entity_vectors[entity, axis]
            products[row, entity] = product
    return products


@kernel
def _multiply_sparse(
    documents: np.ndarray,
    term_offsets: np.ndarray,
    terms: np.ndarray,
    term_weights: np.ndarray,
    posting_offsets: np.ndarray,
    posting_entities: np.ndarray,
    posting_weights: np.ndarray,
    entity_count: int,
) -> np.ndarray:
    products = np.zeros((len(documents), entity_count), np.float32)
    for row, document in enumerate(documents):
        for entry in range(term_offsets[max(document, 0)], term_offsets[document + 1]):
            for posting in range(posting_offsets[terms[entry]], posting_offsets[terms[entry] + 1]):
                products[row, posting_entities[posting]] += term_weights[entry] * posting_weights[posting]
    return products
