"""Two towers that place users and films in one space, so that a search finds candidates.

The other films of the global batch are a row's negatives, whichever worker has them.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

USERS, FILMS = 400, 300
WIDTH, RECENT, CANDIDATES = 16, 8, 20


def feature_spec_fn() -> dict[str, Any]:
    return {
        "user": tf.io.FixedLenFeature([], tf.int64),
        "history": tf.io.RaggedFeature(tf.int64),
        "film": tf.io.FixedLenFeature([], tf.int64),
    }


def inputs_fn(features: dict[str, Any]) -> dict[str, tf.Tensor]:
    return features | {"history": padded(features["history"])}


def padded(history: tf.RaggedTensor) -> tf.Tensor:
    return history[:, -RECENT:].to_tensor(shape=[None, RECENT])


def query_tower() -> keras.Model:
    user = keras.Input((), dtype="int64", name="user")
    history = keras.Input((RECENT,), dtype="int64", name="history")
    is_film = ops.cast(ops.expand_dims(history > 0, -1), "float32")
    recent = ops.mean(layers.Embedding(FILMS + 1, WIDTH)(history) * is_film, axis=1)
    # Half of the rows train without their history, since a request may have none.
    recent = layers.Dropout(0.5, noise_shape=(None, 1))(recent)
    query = layers.Embedding(USERS + 1, WIDTH)(user) + recent
    return keras.Model([user, history], query, name="query_tower")


class TwoTowers(keras.Model):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.query_tower = query_tower()
        self.film_tower = layers.Embedding(FILMS + 1, WIDTH)
        self.hits = keras.metrics.SparseTopKCategoricalAccuracy(CANDIDATES, name="recall")

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        query = self.query_tower([inputs["user"], inputs["history"]])
        return {"query": query, "film": self.film_tower(inputs["film"])}

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        scores = ops.matmul(y_pred["query"], ops.transpose(y_pred["film"]))
        is_own = ops.cast(x["film"][:, None] == x["film"][None, :], "float32")
        # A popular film is a negative more often, which would count against it.
        scores -= ops.log(ops.sum(is_own, 0))
        self.hits.update_state(x["film"], self.all_scores(y_pred["query"]))
        places = ops.arange(ops.shape(scores)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(places, scores, from_logits=True))

    def all_scores(self, query: Any) -> Any:
        return ops.matmul(query, ops.transpose(self.film_tower.embeddings))


def model_fn(context: Any) -> keras.Model:
    model = TwoTowers()
    model.compile(keras.optimizers.Adagrad(0.5, initial_accumulator_value=0.01))
    return model


def signatures_fn(model: TwoTowers, context: Any) -> dict[str, Any]:
    user = tf.TensorSpec([None], tf.int64, "user")
    history = tf.TensorSpec([None, None], tf.int64, "history")

    @tf.function(input_signature=[user, history])
    def query(user: tf.Tensor, history: tf.Tensor) -> dict[str, tf.Tensor]:
        """For a vector index that holds the film tower's rows."""
        return {"query": model.query_tower([user, padded(tf.RaggedTensor.from_tensor(history))])}

    @tf.function(input_signature=[user, history])
    def candidates(user: tf.Tensor, history: tf.Tensor) -> dict[str, tf.Tensor]:
        """Scores every film, which a small catalogue can afford. No film has the id 0."""
        scores = model.all_scores(query(user, history)["query"])[:, 1:]
        return {"films": tf.math.top_k(scores, CANDIDATES).indices + 1}

    return {"query": query, "candidates": candidates}
