"""Four programs with a step of their own. custom_config's "kind" picks one."""

import faults  # noqa: F401
import keras
import tensorflow as tf
from keras import layers, ops

import tfx_convoy

SPEC = {
    "x": tf.io.FixedLenFeature([4], tf.float32),
    "tokens": tf.io.FixedLenFeature([5], tf.int64),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


def feature_spec_fn():
    return SPEC


def network(inputs, outputs, *more):
    hidden = layers.Dense(6, "tanh")
    return keras.Sequential([keras.Input((inputs,)), hidden, *more, layers.Dense(outputs)])


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-3)


def descend(optimizer, tape, loss, weights):
    optimizer.apply(tape.gradient(loss, weights), weights)


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = network(4, 4, layers.Dropout(0.2)), network(2, 4)
        self.seeds = keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean("loss")
        self.compile(adam())

    def bound(self, x, training):
        mean, log_variance = ops.split(self.encoder(x, training=training), 2, -1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        error = self.decoder(mean + ops.exp(log_variance / 2) * noise) - x
        divergence = (mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
        loss = ops.mean(ops.sum(error**2, -1) + ops.sum(divergence, -1))
        self.tracker.update_state(loss)
        return loss

    def train_step(self, features):
        with tf.GradientTape() as tape:
            loss = self.bound(features["x"], True)
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"loss": self.tracker.result()}

    def test_step(self, features):
        self.bound(features["x"], False)
        return {"loss": self.tracker.result()}


class Gan(keras.Model):
    """Two optimizers, two updates, BatchNorm, and noise from tf.random."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(3, 4, layers.BatchNormalization()), network(4, 1)
        self.compile()
        self.for_generator, self.for_critic = adam(), adam()

    def fakes(self, like):
        return self.generator(tf.random.normal([tf.shape(like)[0], 3]), training=True)

    def train_step(self, features):
        real = features["x"]
        both = ops.concatenate([real, self.fakes(real)])
        with tf.GradientTape() as tape:
            on_real, on_fakes = ops.split(self.critic(both), 2)
            critic_loss = ops.mean(ops.softplus(-on_real) + ops.softplus(on_fakes))
        descend(self.for_critic, tape, critic_loss, self.critic.trainable_weights)
        with tf.GradientTape() as tape:
            generator_loss = ops.mean(ops.softplus(-self.critic(self.fakes(real))))
        descend(self.for_generator, tape, generator_loss, self.generator.trainable_weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def test_step(self, features):
        return {"score": ops.mean(self.critic(features["x"]))}


class Distiller(keras.Model):
    """Its teacher is in no layer of the model, and follows the student."""

    def __init__(self):
        super().__init__()
        self.student, teacher = network(4, 2), network(4, 2)
        self.teacher = lambda: teacher
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(adam(), loss, metrics=["accuracy"])

    def call(self, features):
        return self.student(features["x"])

    def train_step(self, data):
        features, y = data
        taught = ops.softmax(self.teacher()(features["x"]))
        with tf.GradientTape() as tape:
            logits = self(features, training=True)
            loss = self.compute_loss(features, y, logits)
            loss += ops.mean(keras.losses.kl_divergence(taught, ops.softmax(logits)))
        descend(self.optimizer, tape, loss, self.student.trainable_weights)
        for slow, quick in zip(self.teacher().weights, self.student.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * quick)
        return self.compute_metrics(features, y, logits) | {"loss": loss}


class TwoTowers(keras.Model):
    """Each query's negatives are the batch's other candidates."""

    def __init__(self):
        super().__init__()
        self.query = network(4, 3)
        self.candidate = keras.Sequential([layers.Embedding(6, 3), layers.GlobalAveragePooling1D()])
        self.compile(adam())

    def call(self, features):
        candidates = tfx_convoy.all_gather(self.candidate(features["tokens"]))
        queries = self.query(features["x"])
        own = ops.sum(queries * self.candidate(features["tokens"]), -1)
        return own - ops.logsumexp(queries @ ops.transpose(candidates), -1)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return -ops.mean(y_pred)


KINDS = {"vae": Vae, "gan": Gan, "distillation": Distiller, "retrieval": TwoTowers}


def model_fn(context):
    return KINDS[context.custom_config["kind"]]()
