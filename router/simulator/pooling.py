"""Responses without generated text: embeddings and scores. They depend only on the input."""

import base64
import math
import random
import struct
from typing import cast

from router.simulator.request import EngineHttpError, JsonFields, count_tokens, flatten_prompt
from router.simulator.response_builder import Json

_DEFAULT_DIMENSIONS = 8
_MAX_DIMENSIONS = 8192


def compute_embeddings(fields: JsonFields) -> Json:
    tokens = count_tokens(fields.get_prompt_bytes("input"))
    inputs = fields.data["input"]
    if not isinstance(inputs, list) or all(isinstance(item, int) for item in inputs):
        inputs = [inputs]
    dimensions = fields.get_optional("dimensions", int) or _DEFAULT_DIMENSIONS
    if not 0 < dimensions <= _MAX_DIMENSIONS:
        raise EngineHttpError(
            400, f"`dimensions` must be from 1 to {_MAX_DIMENSIONS}.", "dimensions"
        )
    use_base64 = fields.get_optional("encoding_format", str) == "base64"

    def embed_item(item: object) -> list[float] | str:
        rng = random.Random(flatten_prompt(item))
        direction = [rng.gauss() for _ in range(dimensions)]
        length = math.hypot(*direction)
        vector = [component / length for component in direction]
        if use_base64:
            return base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode()
        return vector

    data = [
        {"object": "embedding", "index": index, "embedding": embed_item(item)}
        for index, item in enumerate(inputs)
    ]
    return {"object": "list", "data": data, "usage": _build_usage(tokens)}


def rerank_documents(fields: JsonFields) -> Json:
    """Score each document by the fraction of the query's words that it contains."""
    query = fields.get_prompt_bytes("query")
    documents = [flatten_prompt(document) for document in fields.get_required("documents", list)]
    words = set(query.lower().split())
    scores = [len(words & set(text.lower().split())) / max(1, len(words)) for text in documents]
    ranking = sorted(range(len(documents)), key=scores.__getitem__, reverse=True)
    tokens = sum(count_tokens(query + document) for document in documents)
    texts = [{"text": document.decode(errors="replace")} for document in documents]
    results = [
        {"index": index, "document": texts[index], "relevance_score": scores[index]}
        for index in ranking[: fields.get_optional("top_n", int) or None]
    ]
    return {"results": results, "usage": _build_usage(tokens)}


def score_documents(fields: JsonFields) -> Json:
    ranked = rerank_documents(JsonFields({"query": fields.data.get("queries"), **fields.data}))
    results = sorted(
        cast(list[dict[str, int]], ranked["results"]), key=lambda result: result["index"]
    )
    data = [
        {"index": result["index"], "object": "score", "score": result["relevance_score"]}
        for result in results
    ]
    return {"object": "list", "data": data, "usage": ranked["usage"]}


def classify_input(fields: JsonFields) -> Json:
    text = fields.get_prompt_bytes("input")
    probability = random.Random(text).random()
    label = "yes" if probability > 0.5 else "no"
    result = {"index": 0, "label": label, "probs": [1 - probability, probability]}
    return {"object": "list", "data": [result], "usage": _build_usage(count_tokens(text))}


def _build_usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
