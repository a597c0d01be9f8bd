"""Makes flags of the fields in `config.options`."""

import inspect
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic.fields import FieldInfo
from typer import Option

from tfx_convoy.cli.flags.groups import Command, with_parameters
from tfx_convoy.config.flags import Flag
from tfx_convoy.config.options import OPTION_GROUPS, Recipe

Given = dict[str, dict[str, Any]]
"""By group, and under "recipe", the fields for which there is a value."""


class FieldFlag(NamedTuple):
    group: str
    field_name: str
    field: FieldInfo
    form: Flag

    @property
    def name(self) -> str:
        return self.form.name or self.field_name

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def parameter(self) -> inspect.Parameter:
        form, field = self.form, self.field
        default = field.default if form.shows_default and not field.is_required() else None
        if form.parse:
            kind, default = list[str] if form.repeatable else str, form.default_text
        else:
            kind = _bare(field.annotation)
        option = Option(metavar=form.metavar, help=field.description, case_sensitive=False)
        annotation = Annotated[kind if default is not None else kind | None, option]  # type: ignore[valid-type]
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.name, keyword, default=default, annotation=annotation)


def _bare(kind: Any) -> Any:
    """Without None and without constraints, which the field checks itself."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (kind,) = (each for each in typing.get_args(kind) if each is not type(None))
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind


def field_flags() -> Iterator[FieldFlag]:
    for group, model in ({"recipe": Recipe} | OPTION_GROUPS).items():
        for name, field in model.model_fields.items():
            if field.description:
                form = next((each for each in field.metadata if isinstance(each, Flag)), Flag())
                yield FieldFlag(group, name, field, form)


def run_options() -> Command:
    """For `first_from`: a function with a parameter for each flag, which returns `Given`."""
    flags = list(field_flags())

    def collect(**values: Any) -> Given:
        given: Given = {flag.group: {} for flag in flags}
        for flag in flags:
            if (value := values[flag.name]) not in (None, []):
                parse = flag.form.parse
                given[flag.group][flag.field_name] = parse(flag.spelling, value) if parse else value
        return given

    return with_parameters(collect, [flag.parameter() for flag in flags])
