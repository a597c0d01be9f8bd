"""Opens the data that a program has given to Keras, as a feed."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_convoy.system import threads
from tfx_convoy.training import function_internals
from tfx_convoy.training.fit_internals import Indexed
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.state.guard import StateGuard
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.inputs.indexed import IndexedSource
from tfx_convoy.training.inputs.source import Source
from tfx_convoy.training.inputs.tf_data.source import DatasetSource
from tfx_convoy.training.inputs.tf_data.stages import MAPS, PYTHON, stages_in


def open_feed(
    session: Session, is_sharded: Callable[[], bool], dataset: Any, indexed: Indexed | None
) -> Feed:
    source: Source
    if indexed:
        source = IndexedSource(indexed, dataset.element_spec)
    else:
        source = DatasetSource(dataset, threads.of_a_worker())
    guard = StateGuard(session, source.python) if source.python else None
    return Feed(source, session.workers, session.agent, guard, is_sharded)


def python_in(data: Any) -> Any:
    """Return the program's part of it that has a state. A generator makes its own again."""
    if not isinstance(data, tf.data.Dataset):
        return data if hasattr(data, "on_epoch_end") else None
    stages = stages_in(tf.data.experimental.to_variant(data))
    if any(each.has_op({"GeneratorDataset"}) for each in stages):
        return None
    called = (
        x for each in stages if each.kind in MAPS and each.has_op(PYTHON) for x in each.functions
    )
    return [*map(function_internals.python_functions_in, called)]
