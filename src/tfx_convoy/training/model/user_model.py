"""Builds what the model module describes, and checks it against the data."""

import copy
import dataclasses
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import keras

from tfx_convoy.config.data_files import Split
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.preview import Preview
from tfx_convoy.data.sources import feature_lists, tf_example
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.errors import InputError, listed
from tfx_convoy.run.status import WARNING
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model import features, schema, transform
from tfx_convoy.training.model.callbacks import Callbacks, given_by_module
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.model.module import import_model_module
from tfx_convoy.training.model.survey import Survey, overrides


@dataclass(frozen=True)
class ModelContext:
    """What `model_fn` and the module's other functions are given."""

    custom_config: dict[str, Any]
    hyperparameters: dict[str, Any] | None
    feature_spec: FeatureSpec
    """How the training records parse, label included."""
    transform_output: Any
    """Works as a `tft.TFTransformOutput`; None without Transform."""
    global_batch_size: int
    replica_batch_size: int
    replica_count: int


@dataclass
class UserModel:
    """All that the model module describes, built."""

    module: ModuleType
    context: ModelContext
    model: keras.Model
    features: Features
    preview: Preview
    callbacks: Callbacks
    vocabulary_rows: dict[str, str]
    survey: Survey
    _own_seeds: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def sample(self) -> list[bytes]:
        """Return the first few training records."""
        return self.preview.sample("train", self.features.wanted).records

    @property
    def transform_output(self) -> Any:
        return self.context.transform_output

    @property
    def generators(self) -> list[tuple[Any, int]]:
        """Each seed generator's state, with the seed that it had before any step."""
        states = self.survey.generators
        return [(s, self._own_seeds.setdefault(id(s), int(s.numpy()[0]))) for s in states]


def build_user_model(
    job: JobSpec,
    rows: int,
    replicas: int,
    notice: Callable[[str], None],
    surveyor: Callable[[JobSpec, keras.Model, Features], Survey],
) -> UserModel:
    """`surveyor` builds the model's weights, loss, metrics and optimizer."""
    recipe = job.training
    keras.utils.set_random_seed(recipe.seed)
    transform_output = None
    if job.transform_graph:
        transform.defer_library()
        transform_output = transform.TransformOutput(job.transform_graph.url)
    module = import_model_module(job.module)
    preview = Preview(job)
    stated = _stated_spec(job, module, transform_output, notice)
    if stated is None and not preview.has_schema:
        raise InputError(
            "nothing says how to parse the records; "
            "define feature_spec_fn() in the model module, or give a schema"
        )
    spec = schema.spec_of_columns(preview.columns(), recipe) if stated is None else stated
    if not any(map(feature_lists.is_list, spec.values())):
        spec = feature_lists.marking(spec, preview.lists())
    features.check_targets(spec, recipe, preview.keys())

    context = ModelContext(
        custom_config=copy.deepcopy(recipe.custom_config),
        hyperparameters=copy.deepcopy(recipe.hyperparameters),
        feature_spec=dict(spec),
        transform_output=transform_output,
        global_batch_size=recipe.global_batch_size,
        replica_batch_size=rows,
        replica_count=replicas,
    )
    rewind_names, random_state = keras_internals.rewinding_names(), random.getstate()
    if hasattr(module, "layout_fn") and not job.distribution.is_on_mesh:
        notice("layout_fn has no effect: only keras-distribution and tpu shard variables.")
    model = _checked(module.model_fn(context))
    if rows < recipe.global_batch_size and _has_state_for(model, rows):
        # A row's state must stay with its place in the global batch, whatever the layout.
        rewind_names()
        random.setstate(random_state)
        whole = {"replica_batch_size": recipe.global_batch_size, "replica_count": 1}
        model = module.model_fn(context := dataclasses.replace(context, **whole))  # type: ignore[arg-type]
    matched = Features(spec, recipe, model, getattr(module, "inputs_fn", None))
    if stated is None and not hasattr(module, "inputs_fn"):
        schema.check_dense_inputs(model, matched.input_spec)
    if preview.has_schema:
        matched.check_columns(preview.keys())
    if absent := _absent_from_sample(preview, "train", matched):
        notice(f"The first records have no {listed(absent)}; defaults stand in for them.")
    if job.eval_files and (absent := _absent_from_sample(preview, "eval", matched) - absent):
        notice(
            f"{WARNING}The first eval records have no {listed(absent)}, unlike those of training."
        )

    sample = preview.sample("train", matched.wanted).records
    if hasattr(module, "inputs_fn"):
        matched.find_rows(sample[0])
    survey = surveyor(job, model, matched)
    if names := [layer.name for layer in survey.layers if getattr(layer, "stateful", False)]:
        notice(
            f"{WARNING}The records are shuffled, so the stateful layer {names[0]} carries its "
            "state from one to an unrelated one. If they form sequences, call fit on them in "
            "their order, in a run_fn or under tfx-convoy launch."
        )
    callbacks = module.callbacks_fn(context) if hasattr(module, "callbacks_fn") else []
    if recipe.eval_every_steps and not (callbacks or job.eval_files):
        raise InputError("--eval-every-steps is set, but there is no eval data; give --eval too")
    rows_of = module.vocabulary_rows_fn(context) if hasattr(module, "vocabulary_rows_fn") else {}
    checked = Callbacks(given_by_module(callbacks, notice), model, module)
    return UserModel(module, context, model, matched, preview, checked, dict(rows_of), survey)


def _absent_from_sample(preview: Preview, split: Split, matched: Features) -> set[str]:
    sample = preview.sample(split, matched.wanted)
    matched.check_records(sample.records, sample.url, 0)
    return matched.absent_from(tf_example.keys_in_any(sample.records))


def _has_state_for(model: keras.Model, rows: int) -> bool:
    layers = [each for each in keras_internals.layers_of(model) if getattr(each, "stateful", False)]
    states = keras.tree.flatten([getattr(layer, "states", None) for layer in layers])
    return any(state is not None and state.shape[0] == rows for state in states)


def _stated_spec(
    job: JobSpec, module: ModuleType, transform_output: Any, notice: Callable[[str], None]
) -> FeatureSpec | None:
    if hasattr(module, "feature_spec_fn"):
        spec = module.feature_spec_fn()
        if isinstance(spec, tuple) and [*map(type, spec)] == [dict, dict]:
            spec = _joined(*spec)
        if not isinstance(spec, dict):
            raise InputError(
                f"feature_spec_fn returned {type(spec).__name__}; "
                "return a dict of tf.io.FixedLenFeature and the like"
            )
        if job.schema_file and not transform_output:
            notice("The records are parsed by feature_spec_fn, not by the schema.")
        return spec
    if transform_output:
        return dict(transform_output.transformed_feature_spec())
    if job.schema_file:
        return schema.feature_spec(schema.read_schema(job.schema_file.url))
    return None


def _joined(context: FeatureSpec, lists: FeatureSpec) -> FeatureSpec:
    if both := context.keys() & lists.keys():
        raise InputError(
            f"feature_spec_fn has {listed(both)} in the context and among the feature lists; "
            "read one of them as a RaggedFeature with a value_key, under another name"
        )
    return context | {name: feature_lists.as_list(name, item) for name, item in lists.items()}


def _checked(model: Any) -> keras.Model:
    if keras_internals.library_of(model) is not keras:
        raise InputError(
            "model_fn returned a Keras 2 (tf_keras) model; build it with `import keras` instead"
        )
    if not isinstance(model, keras.Model):
        raise InputError(f"model_fn returned {type(model).__name__}; return a keras.Model")
    if not model.compiled or (model.optimizer is None and not overrides(model, "train_step")):
        raise InputError(
            "model_fn returned a model that is not compiled; "
            "call model.compile(optimizer=..., loss=...) before returning it"
        )
    if model.run_eagerly:
        raise InputError("the step always runs as a graph; remove run_eagerly from model.compile")
    return model
