"""Prints the table in docs/options.md, which test_options.py holds to it."""

from tfx_convoy.config.jobs import field_flags
from tfx_convoy.config.options import OPTION_GROUPS


def table():
    rows = ["| Flag | Trainer argument | Default | Meaning |", "|---|---|---|---|"]
    for flag in field_flags():
        field, argument = flag.field, flag.field_name
        if group := OPTION_GROUPS.get(flag.group):
            argument = f"{flag.group}={group.__name__}({argument})"
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default is None else f"`{default!r}`"
        spelling = f"--[no-]{flag.spelling[2:]}" if isinstance(default, bool) else flag.spelling
        rows.append(f"| `{spelling}` | `{argument}` | {shown} | {field.description} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
