"""Parser for pipelines in xDSL's syntax: `a,b{option=value list=x,"y z"}`.

xDSL's parser infers a value's type from its syntax, so it reads a tensor named 007 as 7. This
parser converts each value to the declared type of its option.
"""

import dataclasses
import re
from collections.abc import Callable, Container, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from xdsl.passes import ModulePass

from opt_tool.dialects.core.diagnostics import UsageError, format_unknown_name
from opt_tool.pass_registry import PASS_NAMES, get_pass_class

_STRING_REGEX = r'"(?:[^"\\]++|\\.)*+"'
_VALUE_PATTERN = re.compile(rf'(?:{_STRING_REGEX}|[^\s,{{}}"]++)++')
_PASS_PATTERN = re.compile(
    rf'\s*+([\w-]++)\s*+(?:\{{((?:{_STRING_REGEX}|[^{{}}"]++)*+)\}})?\s*+(?:,|\Z)'
)
_OPTION_PATTERN = re.compile(
    rf"([\w-]++)(?:=({_VALUE_PATTERN.pattern}(?:,{_VALUE_PATTERN.pattern})*+))?(?:\s++|\Z)"
)
_CHARACTERS_BY_ESCAPE = {"n": "\n", "t": "\t", '"': '"', "\\": "\\"}
_SYNTAX_AND_PARSER_BY_TYPE: dict[type, tuple[str, Callable[[str], object]]] = {
    bool: ("true|false", {"true": True, "false": False}.__getitem__),
    int: ("INTEGER", int),
    float: ("NUMBER", float),
    str: ("TEXT", str),
}


type PassClasses = Mapping[str, type[ModulePass]]


def parse_pipeline(text: str, loaded_passes: PassClasses | None = None) -> list[ModulePass]:
    matches = _iterate_matches(
        _PASS_PATTERN, text.strip(), "a pass, such as name or name{option=value}"
    )
    return [
        _build_pass(_resolve_pass_class(match[1], loaded_passes or {}), match[2] or "")
        for match in matches
    ]


def _iterate_matches(
    pattern: re.Pattern[str], text: str, expected_syntax: str
) -> Iterator[re.Match[str]]:
    offset = 0
    while offset < len(text):
        match = pattern.match(text, offset)
        if match is None:
            raise UsageError(f"expected {expected_syntax}, at '{text[offset:][:60]}'")
        yield match
        offset = match.end()


def _resolve_pass_class(pass_name: str, loaded_passes: PassClasses) -> type[ModulePass]:
    if pass_name in loaded_passes:
        return loaded_passes[pass_name]
    if pass_name in PASS_NAMES:
        return get_pass_class(pass_name)
    from opt_tool.plugin import get_external_passes

    external_passes = get_external_passes()
    if pass_name not in external_passes:
        known_names = [*PASS_NAMES, *loaded_passes, *external_passes]
        raise UsageError(format_unknown_name("pass", pass_name, known_names))
    return external_passes[pass_name]()


def _get_option_fields(pass_class: type[ModulePass]) -> dict[str, dataclasses.Field[Any]]:
    fields = dataclasses.fields(pass_class)
    return {field.name.replace("_", "-"): field for field in fields if field.init}


def _build_pass(pass_class: type[ModulePass], options_text: str) -> ModulePass:
    option_fields, option_values = _get_option_fields(pass_class), {}
    for match in _iterate_matches(
        _OPTION_PATTERN, options_text.strip(), f"option=value in {pass_class.name}"
    ):
        option_name = match[1].replace("_", "-")
        if option_name not in option_fields:
            message = format_unknown_name("option", match[1], option_fields)
            raise UsageError(f"{pass_class.name}: {message}")
        field_name = option_fields[option_name].name
        if field_name in option_values:
            raise UsageError(f"{pass_class.name}: option '{option_name}' is specified twice")
        type_hint = get_type_hints(pass_class)[field_name]
        if _starts_another_option(match[2] or "", option_fields):
            raise UsageError(f"{pass_class.name}: separate options with spaces, not commas")
        tokens = [
            re.sub(_STRING_REGEX, _unquote_string, token)
            for token in _VALUE_PATTERN.findall(match[2] or "")
        ]
        try:
            option_values[field_name] = _convert_option_value(tokens, type_hint)
        except KeyError, ValueError:
            expected_syntax, value_text = _format_option_type(type_hint), match[2] or ""
            message = (
                f"{pass_class.name}: '{option_name}' must be {expected_syntax}, got '{value_text}'"
            )
            raise UsageError(message) from None
    if missing_fields := sorted(pass_class.required_fields() - option_values.keys()):
        option_name = missing_fields[0].replace("_", "-")
        raise UsageError(f"{pass_class.name}: option '{option_name}' is required")
    return pass_class(**option_values)


def _starts_another_option(value_text: str, option_names: Container[str]) -> bool:
    partitions = (token.partition("=") for token in _VALUE_PATTERN.findall(value_text)[1:])
    return any(separator and name in option_names for name, separator, _ in partitions)


def _unquote_string(string_match: re.Match[str]) -> str:
    return re.sub(
        r"\\(.)",
        lambda escape: _CHARACTERS_BY_ESCAPE.get(escape[1], escape[0]),
        string_match[0][1:-1],
    )


def format_option_value(text: str) -> str:
    """Format `text` as an option value, quoting and escaping it if necessary."""
    if re.fullmatch(r'[^\s,{}"=]+', text):
        return text
    translation_table = str.maketrans(
        {character: f"\\{escape}" for escape, character in _CHARACTERS_BY_ESCAPE.items()}
    )
    return f'"{text.translate(translation_table)}"'


def _convert_option_value(tokens: list[str], type_hint: Any) -> object:
    origin, type_arguments = get_origin(type_hint), get_args(type_hint)
    if origin in (Union, UnionType):
        if not tokens and NoneType in type_arguments:
            return None
        return _convert_option_value(
            tokens, next(member for member in type_arguments if member is not NoneType)
        )
    if origin is tuple:
        return tuple(_convert_option_value([token], type_arguments[0]) for token in tokens)
    if type_hint is bool and not tokens:
        return True
    (token,) = tokens
    if origin is Literal:
        return {str(choice): choice for choice in type_arguments}[token]
    return _SYNTAX_AND_PARSER_BY_TYPE[type_hint][1](token)


def _format_option_type(type_hint: Any) -> str:
    origin, type_arguments = get_origin(type_hint), get_args(type_hint)
    if origin is Literal:
        return "|".join(map(str, type_arguments))
    if origin is tuple:
        return f"{_format_option_type(type_arguments[0])},..."
    if origin in (Union, UnionType):
        return _format_option_type(
            next(member for member in type_arguments if member is not NoneType)
        )
    return _SYNTAX_AND_PARSER_BY_TYPE[type_hint][0]


def validate_pass_class(pass_class: type[ModulePass]) -> None:
    """Raise a UsageError unless `pass_class` has a name and options valid in pipeline syntax."""
    pass_name = pass_class.name
    if not isinstance(pass_name, str) or not re.fullmatch(r"[\w-]+", pass_name):
        raise UsageError(f"a pass name must consist of letters, digits, _ and -, not {pass_name!r}")
    for option_name, field in _get_option_fields(pass_class).items():
        try:
            _format_option_type(get_type_hints(pass_class)[field.name])
        except NameError as error:
            raise UsageError(f"{pass_name}: invalid type annotation: {error}") from None
        except LookupError, TypeError:
            requirement_text = "must be bool, int, float, str, a Literal, or a tuple of such a type"
            raise UsageError(
                f"{pass_name}: the type of option '{option_name}' {requirement_text}"
            ) from None


def describe_passes(loaded_passes: PassClasses | None = None) -> Iterator[str]:
    """Yield the lines that `--list-passes` prints."""
    pass_names = [*sorted(PASS_NAMES), *(loaded_passes or ())]
    name_width = max(map(len, pass_names))
    for pass_name in pass_names:
        pass_class = _resolve_pass_class(pass_name, loaded_passes or {})
        summary = (pass_class.__doc__ or "").strip().partition("\n")[0]
        yield f"{pass_name:{name_width}}  {summary}"
        for option_name, field in _get_option_fields(pass_class).items():
            line = (
                f"    {option_name}={_format_option_type(get_type_hints(pass_class)[field.name])}"
            )
            if isinstance(field.default, bool):
                line += f" (default: {str(field.default).lower()})"
            elif isinstance(field.default, int | float | str) and field.default != "":
                line += f" (default: {field.default})"
            yield line
