"""A pipeline's runtime parameters."""

from collections.abc import Mapping

from tfx import v1 as tfx

from tfx_convoy.components.shared import Properties
from tfx_convoy.errors import InputError

RuntimeParameter = tfx.dsl.experimental.RuntimeParameter


def parameters_of(pipeline: tfx.dsl.Pipeline) -> list[tfx.dsl.experimental.RuntimeParameter]:
    values = (v for node in pipeline.components for v in node.exec_properties.values())
    return [value for value in values if isinstance(value, RuntimeParameter)]


def set_defaults(pipeline: tfx.dsl.Pipeline, given: Mapping[str, str]) -> None:
    parameters = parameters_of(pipeline)
    if unknown := given.keys() - (names := {parameter.name for parameter in parameters}):
        known = ", ".join(sorted(names)) or "none"
        raise InputError(f"the pipeline has no parameter {min(unknown)}; it has: {known}")
    for parameter in parameters:
        if (text := given.get(parameter.name)) is not None:
            try:
                parameter.default = (parameter.ptype or str)(text)
            except ValueError:
                kind = "a whole number" if parameter.ptype is int else "a number"
                raise InputError(
                    f"the parameter {parameter.name} is {text!r}; give {kind}"
                ) from None


def with_defaults(exec_properties: Properties) -> Properties:
    return {
        k: v.default if isinstance(v, RuntimeParameter) else v for k, v in exec_properties.items()
    }
