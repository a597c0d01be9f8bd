"""TFX's Pusher, with whole versions, labels and a way back."""

from tfx import types
from tfx.components.pusher import component as stock
from tfx.dsl.components.base import base_component, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import pusher_pb2
from tfx.types import standard_artifacts, standard_component_specs
from tfx.utils import json_utils

from tfx_convoy.components.pusher.executor import Executor, PusherOptions
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER
from tfx_convoy.errors import InputError
from tfx_convoy.serving.options import Promotion


class PusherSpec(standard_component_specs.PusherSpec):  # type: ignore[misc]
    PARAMETERS = standard_component_specs.PusherSpec.PARAMETERS | OPTIONS_PARAMETER


class Pusher(stock.Pusher):  # type: ignore[misc]
    """See components/pusher/README.md."""

    SPEC_CLASS = PusherSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    def __init__(
        self,
        model: types.BaseChannel | None = None,
        model_blessing: types.BaseChannel | None = None,
        infra_blessing: types.BaseChannel | None = None,
        push_destination: pusher_pb2.PushDestination | RuntimeParameter | None = None,
        custom_config: dict[str, object] | None = None,
        custom_executor_spec: executor_spec.ExecutorSpec | None = None,
        *,
        promotion: Promotion | None = None,
    ) -> None:
        if model is None and infra_blessing is None:
            raise InputError("Pusher needs a model, or an infra_blessing that holds one")
        if push_destination is None:
            raise InputError("Pusher needs a push_destination with a filesystem base_directory")
        if custom_executor_spec or custom_config:
            raise InputError(
                "this Pusher has its own executor, which reads no custom_config; for a custom "
                "executor keep the stock Pusher, which accepts ServingCheck's blessing too"
            )
        spec = PusherSpec(
            model=model,
            model_blessing=model_blessing,
            infra_blessing=infra_blessing,
            push_destination=push_destination,
            custom_config=json_utils.dumps(custom_config),
            pushed_model=types.Channel(type=standard_artifacts.PushedModel),
            **{OPTIONS_KEY: PusherOptions(promotion=promotion or Promotion()).model_dump_json()},
        )
        # The stock constructor can only build the stock spec.
        base_component.BaseComponent.__init__(self, spec=spec)
