"""However a table is looked up, Adam sees the entries that it sees under plain Keras."""

import pytest

from tests.safety.scripts import Script

TEXT = """
    library = __import__(%r)
    library.utils.set_random_seed(0)
    layers = library.layers
    ids = np.random.randint(0, 5, (22, 5))
    x = np.random.normal(size=(22, 5, 2)).astype("float32") / 10
    y = x + np.arange(5, dtype="float32")[:, None]

    def distinct(table, ids):
        some, places = tf.unique(tf.reshape(ids, [-1]))
        return tf.reshape(tf.gather(table(some), places), [-1, 5, 2])

    ways = {
        "positions": lambda table, ids: table(tf.range(5)),
        "by its shape": lambda table, ids: table(tf.range(tf.shape(ids)[1])[None]),
        "tiled": lambda table, ids: table(tf.broadcast_to(tf.range(5), tf.shape(ids))),
        "by row": lambda table, ids: table(ids),
        "distinct": distinct,
    }

    class Looking(layers.Layer):
        def __init__(self, ways):
            super().__init__()
            self.ways, self.tables = ways, [layers.Embedding(5, 2) for _ in ways]
        def call(self, inputs):
            return inputs[0] + sum(way(t, inputs[1]) for way, t in zip(self.ways, self.tables))

    class Outside(library.Model):
        def __init__(self):
            super().__init__()
            self.body, self.table = layers.Dense(2), layers.Embedding(5, 2)
        def train_step(self, data):
            with tf.GradientTape() as tape:
                guess = self.body(data[0][0]) + self.table(tf.range(5))
                loss = tf.reduce_mean((guess - data[1]) ** 2)
            weights = self.body.trainable_weights + self.table.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {"loss": loss}

    def of(ways):
        inputs = [library.Input((5, 2)), library.Input((5,), dtype="int32")]
        return library.Model(inputs, Looking(ways)(inputs))

    outside = Outside()
    outside.body(x), outside.table(ids)
    both = of([lambda table, ids: table(ids) + table(tf.range(5))])
    results = []
    for model in (of([*ways.values()]), outside, both):
        model.compile(library.optimizers.Adam(0.01), "mse")
        model.fit([x, ids], y, batch_size=11, epochs=3, shuffle=False, verbose=0)
        results += [each.numpy() for layer in model.layers for each in layer.weights]
    save(*results)
"""


@pytest.mark.parametrize(
    ("library", "workers"), [("keras", 2), pytest.param("tf_keras", 3, marks=pytest.mark.soak)]
)
def test_every_kind_of_lookup_trains_as_in_plain_keras(tmp_path, library, workers):
    run = Script(tmp_path, TEXT % library, workers=workers, checkpoint_every_steps=None)
    run.train()
    (warning,) = run.status()["warnings"]
    assert "how to split them: Unique (" in warning
    run.assert_as_in_plain_keras()
