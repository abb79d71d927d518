"""The baseline of the `serve` benchmark: a KERMIT model served with FastAPI and sentence-transformers.

Usage: python -m benchmarks.plain_endpoint DIRECTORY PORT, where `benchmarks.serve` has written DIRECTORY.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer, util

_TOP = 10  # answers per response


class PredictRequest(BaseModel):
    """A query with either a head or a tail."""

    head: str | None = None
    tail: str | None = None
    relation: str


def build_app(directory):
    """Return a FastAPI application that serves the encoder, entity vectors and graph in `directory`."""
    app = FastAPI()
    encoder = SentenceTransformer(str(directory / "encoder"))
    entity_vectors = torch.from_numpy(np.load(directory / "vectors.npy")).to(encoder.device)
    ids, texts, phrases, known_answers = json.loads((directory / "graph.json").read_bytes())

    @app.post("/v1/predict")
    def predict_answers(query: PredictRequest):
        entity = query.head or query.tail
        relation_key = f"{query.relation}\t{int(query.head is None)}"
        vector = encoder.encode(f"{texts[entity]} [SEP] {phrases[relation_key]}", convert_to_tensor=True)
        masked = {entity, *known_answers.get(f"{entity}\t{relation_key}", ())}
        hits = util.semantic_search(vector, entity_vectors, top_k=_TOP + len(masked), score_function=util.dot_score)[0]
        answers = [{"id": ids[hit["corpus_id"]], "score": hit["score"]} for hit in hits]
        return {"answers": [answer for answer in answers if answer["id"] not in masked][:_TOP]}

    return app


if __name__ == "__main__":
    uvicorn.run(build_app(Path(sys.argv[1])), host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
