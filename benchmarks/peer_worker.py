"""One worker of a peer. It notes the time after each call of its graph, and at the end the loss."""

import argparse
import json
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from benchmarks import workload

WORKLOAD = workload.chosen()
STEPS_PER_BACKUP = 500


def batches(files):
    """Parsed once, and later shuffled batch by batch: the least work that tf.data can do."""

    def parse(records):
        features = tf.io.parse_example(records, workload.chosen().spec)
        return {key: value for key, value in features.items() if key != "y"}, features["y"]

    records = tf.data.TFRecordDataset([str(file) for file in files], "GZIP")
    return records.batch(workload.chosen().batch, drop_remainder=True).map(parse).cache()


def endless(arguments):
    files = sorted(arguments.data.iterdir())[arguments.rank :: arguments.workers]
    return batches(files).shuffle(64).repeat().prefetch(4)


def note(arguments, step):
    if arguments.rank == 0:
        with (arguments.folder / "steps").open("a") as log:
            print(time.time(), step, file=log)


def fit(keras, strategy, arguments, backup=False):
    per_call = 20 if backup else WORKLOAD.steps_per_call
    per_epoch = STEPS_PER_BACKUP if backup else arguments.steps
    with strategy.scope():
        model, options = WORKLOAD.build(keras)
        model.compile(**options, steps_per_execution=per_call)

    def note_step(batch, logs):
        note(arguments, int(model.optimizer.iterations.numpy()))

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note_step)]
    if backup:
        callbacks.append(keras.callbacks.BackupAndRestore(str(arguments.folder / "backup")))
    data = endless(arguments)
    if arguments.workers > 1:
        data = strategy.distribute_datasets_from_function(lambda _: endless(arguments))
    epochs = max(1, arguments.steps // per_epoch)
    model.fit(data, epochs=epochs, steps_per_epoch=per_epoch, verbose=0, callbacks=callbacks)
    return model


def tf_keras_fit(arguments, backup=False):
    import tf_keras

    return fit(tf_keras, tf.distribute.MultiWorkerMirroredStrategy(), arguments, backup)


def keras_fit(arguments):
    import keras

    return fit(keras, tf.distribute.get_strategy(), arguments)


def mesh_fit(arguments):
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
    import keras

    spread = keras.distribution
    layouts = spread.LayoutMap(spread.DeviceMesh((2, 2), ["batch", "model"], jax.devices()))
    layouts.update(workload.layout_fn(None))
    spread.set_distribution(spread.ModelParallel(layout_map=layouts))
    model, options = WORKLOAD.build(keras)
    model.compile(**options)

    def note_step(batch, logs):
        if (batch + 1) % WORKLOAD.steps_per_call == 0:
            float(logs["loss"])  # wait for the step
            note(arguments, batch + 1)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=note_step)
    model.fit(endless(arguments), steps_per_epoch=arguments.steps, verbose=0, callbacks=[callback])
    return model


def hand_written(arguments):
    import keras

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, options = WORKLOAD.build(keras)
        model.compile(**options)
        model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    @tf.function
    def call(iterator):
        for _ in tf.range(WORKLOAD.steps_per_call):
            strategy.run(step, next(iterator))

    with strategy.scope():
        x, y = next(iter(endless(arguments)))
        model.compute_loss(x, y, model(x))
    iterator = iter(strategy.distribute_datasets_from_function(lambda _: endless(arguments)))
    for done in range(0, arguments.steps, WORKLOAD.steps_per_call):
        call(iterator)
        note(arguments, done + WORKLOAD.steps_per_call)
    return model


def lone_step(arguments):
    """Our own step with nobody to exchange with, on one batch that is already parsed."""
    from tfx_convoy.config.data_files import find_data_files
    from tfx_convoy.config.module_sources import read_module_file
    from tfx_convoy.config.options import Recipe
    from tfx_convoy.config.placement import Placement
    from tfx_convoy.config.spec import JobSpec
    from tfx_convoy.training.collectives.reducer import Alone
    from tfx_convoy.training.frontends.module.backend import Backend
    from tfx_convoy.training.step.devices import Devices

    job = JobSpec(
        run_dir=str(arguments.folder),
        module=read_module_file(workload.__file__),
        train_files=find_data_files("train", [str(arguments.data)]),
        recipe=Recipe(label_key="y", global_batch_size=WORKLOAD.batch),
        steps=arguments.steps,
    )
    reporter = SimpleNamespace(enter=lambda _: None, notice=print)
    backend = Backend(job, Devices(Placement(), 0, Alone()), reporter)
    user_model = backend.build_model()
    program = backend.build_runner(user_model, backend.build_state(user_model), None)
    records = tf.data.TFRecordDataset(job.train_files[0].url, "GZIP").batch(WORKLOAD.batch, True)
    inputs, labels, _ = user_model.features.parse_for_training(next(iter(records)))
    element = tf.range(WORKLOAD.batch, dtype=tf.int64), inputs, labels, ()
    iterators = [iter(tf.data.Dataset.from_tensors(element).repeat())]
    return lambda: program.run(iterators, 0, WORKLOAD.steps_per_call, stop=False)


def limit(arguments):
    tf.config.threading.set_inter_op_parallelism_threads(1)
    call = lone_step(arguments)
    for done in range(0, arguments.steps, WORKLOAD.steps_per_call):
        call()
        note(arguments, done + WORKLOAD.steps_per_call)


def clocks(arguments):
    """Writes the seconds of calls with the step's clocks and without, which take turns."""
    from tfx_convoy.training import graphs

    tf.config.threading.set_inter_op_parallelism_threads(1)
    timed = lone_step(arguments)
    graphs.clocked = lambda tensors: (tensors, 0.0)
    calls = timed, lone_step(arguments)
    pairs = [[timeit.timeit(call, number=1) for call in calls] for _ in range(100)]
    (arguments.folder / "pairs").write_text(json.dumps(pairs))


def final_loss(model, data):
    """Over the first file, and without regularizers."""
    loss = tf.keras.losses.get(workload.chosen().loss)
    pairs = batches(sorted(data.iterdir())[:1])
    values = [
        loss(
            y.numpy()[:, None],
            np.asarray(model({k: v.numpy() for k, v in x.items()}, training=False)),
        )
        for x, y in pairs
    ]
    return float(np.mean(values))


KINDS = {
    "backup": lambda arguments: tf_keras_fit(arguments, backup=True),
    "fit": tf_keras_fit,
    "keras-fit": keras_fit,
    "mesh-fit": mesh_fit,
    "loop": hand_written,
    "limit": limit,
    "clocks": clocks,
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=KINDS)
    for name, kind in {
        "data": Path,
        "folder": Path,
        "steps": int,
        "rank": int,
        "workers": int,
    }.items():
        parser.add_argument(name, type=kind)
    arguments = parser.parse_args()
    model = KINDS[arguments.kind](arguments)
    if arguments.rank == 0:
        measured = model and arguments.kind != "backup"
        loss = final_loss(model, arguments.data) if measured else None
        (arguments.folder / "loss").write_text(json.dumps(loss))
        (arguments.folder / "finished").touch()
    time.sleep(3600)  # a worker that left would make its peer fail


if __name__ == "__main__":
    main()
