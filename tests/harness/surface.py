"""Print okazu's public names, one on each line. It runs against any release."""

import inspect

import click

import okazu
from okazu.api import admin, app
from okazu.cli import main
from okazu.settings import Settings


def commands(command, path):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
        yield from (f"{path} {parameter.name}={c}" for c in getattr(parameter.type, "choices", ()))
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


def members(name):
    yield name
    for member, value in vars(getattr(okazu, name)).items():
        if member == "__init__" or not member.startswith("_"):
            parameters = inspect.signature(value).parameters if inspect.isfunction(value) else ()
            yield f"{name}.{member}"
            yield from (f"{name}.{member}({at}: {each})" for at, each in enumerate(parameters))


print(*commands(main, "okazu"), sep="\n")
print(*(f"OKAZU_{name.upper()}" for name in Settings.model_fields), sep="\n")
print(*(f"{each.method} {each.path}" for each in (*app.ENDPOINTS, *admin.ENDPOINTS)), sep="\n")
print(*(line for name in okazu.__all__ for line in members(name)), sep="\n")
print(f"ray_application{[*inspect.signature(okazu.ray_application).parameters]}")
