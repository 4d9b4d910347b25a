"""Reading a profile from its TOML file."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.errors import KilnError
from tensorkiln.formats.tflite.schema import (
    OPTION_ENUMS,
    enum_names,
    named_setting,
    option_defaults,
)
from tensorkiln.formats.tflite.targets.profile import Profile, Rule

VERSION = 1
_FOLDER = Path(__file__).parent / "profiles"
_DTYPES = [
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("string", "resource", "int4"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


class ProfileError(KilnError):
    """A profile is missing or malformed."""


class _Kind(NamedTuple):
    description: str
    fits: Callable[[Any], bool]


def _list_of(kind: _Kind, description: str, *, empty: bool = True) -> _Kind:
    def fits(item: Any) -> bool:
        return type(item) is list and (empty or bool(item)) and all(map(kind.fits, item))

    return _Kind(description, fits)


def _table_of(kind: _Kind, description: str, keys: str) -> _Kind:
    def fits(item: Any) -> bool:
        return type(item) is dict and all(
            re.fullmatch(keys, key) and kind.fits(entry) for key, entry in item.items()
        )

    return _Kind(description, fits)


_FLAG = _Kind("true or false", lambda item: type(item) is bool)
_COUNT = _Kind("a whole number without quotes", lambda item: type(item) is int and item >= 0)
_TEXT = _Kind("text in quotes", lambda item: type(item) is str and bool(item.strip()))
_TABLE = _Kind("a table", lambda item: type(item) is dict)
_NUMBER = _Kind("", lambda item: type(item) in (int, float))
_SETTING = _Kind("", lambda item: type(item) in (str, int, float, bool))
_TEXTS = _list_of(_TEXT, "a list of names in quotes")
_TYPES = _list_of(_TEXT, 'a list such as ["float32", "int8"]', empty=False)
_PLACES = _list_of(_COUNT, "a list of positions, counted from 0")

_RULE_KEYS = {
    "dtypes": _TYPES,
    "input_dtypes": _table_of(_TYPES, 'like { 1 = ["int32"] }', "[0-9]{1,9}"),
    "input_ranks": _table_of(_list_of(_COUNT, "", empty=False), "like { 0 = [4] }", "[0-9]{1,9}"),
    "input_values": _table_of(_list_of(_NUMBER, "", empty=False), "like { 3 = [1] }", "[0-9]{1,9}"),
    **dict.fromkeys(("quantized", "hybrid", "per_channel", "dynamic_shapes"), _FLAG),
    **dict.fromkeys(("min_rank", "max_rank", "max_version", "max_inputs", "max_outputs"), _COUNT),
    **dict.fromkeys(("constant_inputs", "required_inputs", "centred_inputs"), _PLACES),
    "options": _table_of(_list_of(_SETTING, "", empty=False), 'like { padding = ["SAME"] }', ".+"),
}
_TOP_KEYS = {
    "version": _COUNT,
    **dict.fromkeys(("name", "description", "device", "extends"), _TEXT),
    **dict.fromkeys(("fallback", "split_by_type"), _FLAG),
    **dict.fromkeys(("sources", "without"), _TEXTS),
    "defaults": _TABLE,
    "accept": _list_of(_TABLE, "tables that are each headed [[accept]]"),
}


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_profile(target: str | os.PathLike[str]) -> Profile:
    """A built-in profile by its name, or the user's by its path."""
    if not isinstance(target, (str, os.PathLike)):
        raise ProfileError(f"a target is a name or a path, not {type(target).__name__}")
    is_built_in = isinstance(target, str) and target.lower() in built_in_names()
    path = _FOLDER / f"{target}.toml".lower() if is_built_in else Path(os.path.expanduser(target))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ProfileError(f"the profile {path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ProfileError(
            f"the target {os.fspath(target)!r} is not one of {', '.join(built_in_names())}, "
            f"nor a profile's file ({reason.lower()})"
        ) from None
    try:
        return _profile(tomllib.loads(text), path.stem)
    except tomllib.TOMLDecodeError as error:
        raise ProfileError(f"the profile {path} is not valid TOML: {error}") from None
    except ProfileError as error:
        raise ProfileError(f"the profile {path}: {error}") from None


def _profile(document: Mapping[str, Any], stem: str) -> Profile:
    if "version" not in document:
        raise ProfileError(f"it must begin with version = {VERSION}")
    _check_table({"version": document["version"]}, _TOP_KEYS, "")
    if document["version"] != VERSION:
        raise ProfileError(
            f"its version is {document['version']!r}, but this tensorkiln reads version {VERSION}"
        )
    _check_table(document, _TOP_KEYS, "")
    base = Profile(stem, "DEVICE", {}, {})
    if "extends" in document:
        _check_names([document["extends"]], built_in_names(), "extends", "built-in target")
        base = load_profile(document["extends"])
    device = document.get("device", base.device).upper()
    if not re.fullmatch(r"[A-Z0-9]{1,32}", device) or device == "CPU":
        raise ProfileError(
            f"device is {device!r}: use letters and digits, and not CPU, which runs the rest"
        )
    without = document.get("without", [])
    _check_names(without, [*base.builtins, *base.custom], "without", "op of the extended profile")
    defaults = document.get("defaults", {})
    _check_table(defaults, _RULE_KEYS, "[defaults]: ")
    _rule(defaults, "[defaults]: ")

    listed: dict[str, dict[str, list[Rule]]] = {"ops": {}, "custom_ops": {}}
    for number, table in enumerate(document.get("accept", []), 1):
        where = f"[[accept]] number {number}: "
        _check_table(table, _RULE_KEYS | dict.fromkeys(listed, _TEXTS), where)
        if not any(map(table.get, listed)):
            raise ProfileError(f"{where}it names no ops or custom_ops")
        builtins = set(enum_names("BuiltinOperator").values()) - {"CUSTOM"}
        _check_names(table.get("ops", []), builtins, f"{where}ops", "TFLite builtin op")
        rule = _rule(defaults | {key: table[key] for key in table if key in _RULE_KEYS}, where)
        for key, rules in listed.items():
            for name in table.get(key, []):
                rules.setdefault(name, []).append(rule)
    if "extends" not in document and not any(listed.values()):
        raise ProfileError("it accepts nothing: add an [[accept]] table, or extends")
    return Profile(
        document.get("name", stem),
        device,
        {name: old for name, old in base.builtins.items() if name not in without} | listed["ops"],
        {name: old for name, old in base.custom.items() if name not in without}
        | listed["custom_ops"],
        document.get("fallback", base.fallback),
        document.get("split_by_type", base.split_by_type),
    )


def _rule(table: Mapping[str, Any], where: str) -> Rule:
    fields = dict(table)
    for key in ("input_dtypes", "input_ranks", "input_values"):
        fields[key] = {int(at): allowed for at, allowed in table.get(key, {}).items()}
    fields["options"] = {
        option: [named_setting(option, setting) for setting in settings]
        for option, settings in table.get("options", {}).items()
    }
    rule = Rule(**fields)
    for dtypes in (rule.dtypes or (), *rule.input_dtypes.values()):
        _check_names(dtypes, _DTYPES, f"{where}dtypes", "dtype")
    for option, settings in rule.options.items():
        _check_names([option], option_defaults(), f"{where}options", "option of a TFLite op")
        if option in OPTION_ENUMS:
            members = enum_names(OPTION_ENUMS[option]).values()
            _check_names(settings, members, f"{where}options", f"value of {option}")
        elif any(isinstance(setting, str) for setting in settings):
            raise ProfileError(f"{where}options: {option} takes numbers or flags, without quotes")
    return rule


def _check_table(table: Mapping[str, Any], kinds: Mapping[str, _Kind], where: str) -> None:
    for key, item in table.items():
        if key not in kinds:
            raise ProfileError(f"{where}there is no key {key!r}{_hint(key, kinds)}")
        if not kinds[key].fits(item):
            raise ProfileError(f"{where}{key} must be {kinds[key].description}, not {item!r}")


def _check_names(names: Collection[Any], known: Collection[str], where: str, what: str) -> None:
    for name in names:
        if name not in known:
            raise ProfileError(f"{where}: {name!r} is no {what}{_hint(str(name), known)}")


def _hint(name: str, known: Collection[str]) -> str:
    by_lower_case = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f". Did you mean {by_lower_case[close[0]]!r}?"
    return f". Choose from {', '.join(sorted(known))}" if 0 < len(known) <= 20 else ""
