"""Build a `ServerConfig` from flags and environment variables, with pydantic-settings."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import ValidationError, create_model
from pydantic_settings import BaseSettings, SettingsConfigDict

from siamfast_core.errors import InvalidInput
from siamfast_server.config import (
    ENVIRONMENT_PREFIX,
    ServerConfig,
    get_flag_name,
    get_variable_name,
)

_SETTINGS = {setting.name: setting for setting in fields(ServerConfig)}


class _EnvironmentSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENVIRONMENT_PREFIX, env_ignore_empty=True, extra="ignore"
    )


def load_config(flag_values: Mapping[str, Any]) -> ServerConfig:
    """Parse the settings. A flag overrides its variable, and an empty variable is ignored.

    Args:
        flag_values: The flags on the command line, by setting name. Other keys are ignored.

    Returns:
        The validated settings.

    Raises:
        InvalidInput: A value is invalid. The message names its flag or variable.
    """
    definitions: dict[str, Any] = {
        name: (setting.type, setting.default) for name, setting in _SETTINGS.items()
    }
    model = create_model("ServerSettings", __base__=_EnvironmentSettings, **definitions)
    try:
        return ServerConfig(**model(**flag_values).model_dump())
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        source = get_flag_name(name) if name in flag_values else get_variable_name(name)
        value = f", got {first_error['input']!r}" if _SETTINGS[name].repr else ""
        raise InvalidInput(f"{source}: {first_error['msg']}{value}") from None
