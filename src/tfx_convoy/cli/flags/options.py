"""Makes flags of the fields in `config.options`.

The parser of pydantic-settings is not used, since it would rename released flags.
"""

import inspect
import types
import typing
from typing import Annotated, Any

from typer import Option

from tfx_convoy.cli.flags.groups import Command, with_parameters
from tfx_convoy.config.jobs import FieldFlag, Given, field_flags

_FOR_MODEL_FN = ("recipe", "packing")


def _parameter(flag: FieldFlag) -> inspect.Parameter:
    form, field = flag.form, flag.field
    default = field.default if form.shows_default and not field.is_required() else None
    if form.parse:
        kind, default = list[str] if form.repeatable else str, form.default_text
    else:
        kind = _bare(field.annotation)
    option = Option(metavar=form.metavar, help=field.description, case_sensitive=False)
    annotation = Annotated[kind if default is not None else kind | None, option]  # type: ignore[valid-type]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(flag.name, keyword, default=default, annotation=annotation)


def _bare(kind: Any) -> Any:
    """Strip None from the type, and the constraints that the field checks itself."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (kind,) = (each for each in typing.get_args(kind) if each is not type(None))
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind


def run_options(*, with_recipe: bool = True) -> Command:
    """Build for `first_from` a function with a parameter for each flag, which returns `Given`."""
    flags = [flag for flag in field_flags() if with_recipe or flag.group not in _FOR_MODEL_FN]

    def collect(**values: Any) -> Given:
        given: Given = {flag.group: {} for flag in flags}
        for flag in flags:
            if (value := values[flag.name]) not in (None, []):
                parse = flag.form.parse
                given[flag.group][flag.field_name] = parse(flag.spelling, value) if parse else value
        return given

    return with_parameters(collect, [_parameter(flag) for flag in flags])
