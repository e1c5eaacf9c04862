"""What to export, from a JSON configuration. Flags arrive as keys of the same document."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from ort_optim import arguments
from ort_optim.config import with_numbers
from ort_optim.graph.checks import StepOptions
from ort_optim.names import listed
from ort_optim.notices import warn
from ort_optim.rules import RULES, Rule
from ort_optim.schedules import schedule_from_config

STEP_KEYS = tuple(StepOptions().saved())
GRADIENT_OPTIONS = {
    "sparse": ("weighted", "padding_idx"),
    "pooled": ("pooling", "weighted", "padding_idx"),
}
ACCUMULATION = "gradient_accumulation_steps"  # DeepSpeed's name.
_KEYS = {ACCUMULATION, "optimizer", "scheduler", "groups", "frozen", *GRADIENT_OPTIONS, *STEP_KEYS}


@dataclass(frozen=True)
class Settings:
    """What to export, from a configuration file and the flags.

    `gradients` maps a kind of gradient to patterns, and each of those to options of `Param`.
    """

    rules: dict[str, Rule]
    gradients: dict[str, dict[str, Mapping[str, Any]]]
    frozen: list[str]
    step: StepOptions
    accumulate: Any


def read_settings(config: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """A key of `flags` replaces the same key of `config`."""
    config = {key: value for key, value in config.items() if value is not None}
    if "gradient_clipping" in config:  # DeepSpeed's name for clip_norm, where 0 turns it off.
        if "clip_norm" in config:
            raise ValueError("gradient_clipping and clip_norm are the same setting; keep one")
        limit = with_numbers(config.pop("gradient_clipping"))
        if "clip_norm" not in flags:
            _refuse_auto("", {"gradient_clipping": limit})
            config["clip_norm"] = arguments.number("gradient_clipping", limit) or None
    config |= flags
    if unknown := [key for key in config if key not in _KEYS]:
        warn(f"these keys are not used: {listed(unknown, most=20)}")

    step = {key: with_numbers(config[key]) for key in STEP_KEYS if key in config}
    _refuse_auto("", step)
    return Settings(
        rules=_rules(config),
        gradients={kind: _gradients(kind, config.get(kind, {})) for kind in GRADIENT_OPTIONS},
        frozen=_patterns("frozen", config.get("frozen", [])),
        step=StepOptions(**step),
        accumulate=with_numbers(config.get(ACCUMULATION, 1)),
    )


def _rules(config: Mapping[str, Any]) -> dict[str, Rule]:
    rules = {}
    for pattern, block in _object("groups", config.get("groups", {})).items():
        place = f"groups[{pattern!r}]"
        block = _object(place, block, known=("type", "params", "scheduler"))
        with _about(f"group {pattern!r}"):
            rules[pattern] = _rule(place, block, block.get("scheduler"))
    if "optimizer" in config:
        if "*" in rules:
            raise ValueError("the group '*' leaves nothing for --rule or 'optimizer'; keep one")
        block = _object("optimizer", config["optimizer"], known=("type", "params"))
        rules["*"] = _rule("optimizer", block, config.get("scheduler"))
    elif not rules:
        raise ValueError(
            f"choose a rule with --rule, or with 'optimizer' in --config: {', '.join(RULES)}"
        )
    elif "scheduler" in config:
        raise ValueError("'scheduler' needs --rule or 'optimizer'; a group takes one of its own")
    return rules


def _rule(place: str, block: Mapping[str, Any], scheduler: Any) -> Rule:
    kind = _rule_type(place, block.get("type"))
    options = with_numbers(_object(f"{place}.params", block.get("params", {})))
    _object(kind.__name__, options, known=tuple(field.name for field in fields(kind)))
    if scheduler is not None and options.get("lr") == "auto":
        del options["lr"]
    _refuse_auto(f"{place}.params.", options)
    with _about(kind.__name__):
        rule = kind(**options)
    if scheduler is None:
        return rule
    return replace(rule, lr=schedule_from_config({"scheduler": scheduler}, lr=options.get("lr")))


def _rule_type(place: str, name: Any) -> type[Rule]:
    """`RowwiseAdagrad` may also be written `rowwise-adagrad` or `rowwise_adagrad`."""
    if not isinstance(name, str):
        raise ValueError(f"{place}.type must be one of {', '.join(RULES)}, got {name!r}")
    for known, kind in RULES.items():
        if known.lower() == name.lower().replace("-", "").replace("_", ""):
            return kind
    raise ValueError(
        f"there is no rule {name!r}; the rules are {', '.join(RULES)}, "
        "and on the command line options follow commas, as in Adagrad,lr=0.1"
    )


def _gradients(kind: str, value: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(value, Mapping):
        return {pattern: {} for pattern in _patterns(kind, value)}
    return {
        pattern: _object(f"{kind} {pattern!r}", with_numbers(options), known=GRADIENT_OPTIONS[kind])
        for pattern, options in value.items()
    }


def _patterns(place: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{place} must be a list of names or globs, got {value!r}")
    return value


def _object(place: str, value: Any, known: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{place} must be a JSON object, got {value!r}")
    if known is not None and (unknown := [key for key in value if key not in known]):
        raise ValueError(f"{place} does not take {listed(unknown)}; it takes {', '.join(known)}")
    return value


def _refuse_auto(prefix: str, values: Mapping[str, Any]) -> None:
    if keys := [prefix + key for key, value in values.items() if value == "auto"]:
        raise ValueError(f'"auto" cannot be inferred here; give a value for {", ".join(keys)}')


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject}: {error}") from None
