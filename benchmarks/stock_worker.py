"""The peer: tf_keras's fit under MultiWorkerMirroredStrategy, with BackupAndRestore."""

import sys
import time
from pathlib import Path

import tensorflow as tf
import tf_keras

from benchmarks import workload

STEPS_PER_CALL = 20
STEPS_PER_BACKUP = 500


def main(data, folder, steps):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def dataset(context):
        files = sorted(map(str, data.iterdir()))[context.input_pipeline_id :: 2]
        records = tf.data.TFRecordDataset(files, "GZIP").cache().shuffle(10_000).repeat()
        batches = records.batch(workload.GLOBAL_BATCH // 2)
        parsed = batches.map(lambda batch: tf.io.parse_example(batch, workload.SPEC))
        return parsed.map(lambda features: (features["x"], features["y"])).prefetch(4)

    def note_step(*_):
        if strategy.cluster_resolver.task_id == 0:
            with (folder / "steps").open("a") as log:
                print(time.time(), int(model.optimizer.iterations.numpy()), file=log)

    with strategy.scope():
        model, options = workload.build(tf_keras)
        model.compile(**options, steps_per_execution=STEPS_PER_CALL)
    model.fit(
        strategy.distribute_datasets_from_function(dataset),
        epochs=max(1, steps // STEPS_PER_BACKUP),
        steps_per_epoch=STEPS_PER_BACKUP,
        verbose=0,
        callbacks=[
            tf_keras.callbacks.BackupAndRestore(str(folder / "backup")),
            tf_keras.callbacks.LambdaCallback(on_train_batch_end=note_step),
        ],
    )
    (folder / "finished").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
